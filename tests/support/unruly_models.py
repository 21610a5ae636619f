"""Models whose `forward` has state, side effects or hooks, and a loop that trains them."""

import copy
import random
from contextlib import ExitStack

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from onmt_gradlog import watch

WIDTH, WORDS = 8, 11
GLOBAL_LOSSES = []


class Quirk(nn.Module):
    """A layer from and to (rows, time, WIDTH). `seen` is whatever else a run must keep equal."""

    def __init__(self):
        super().__init__()
        self.linear, self.seen = nn.Linear(WIDTH, WIDTH), []


class HiddenStateInAList(Quirk):
    def __init__(self):
        super().__init__()
        self.state = [torch.zeros(WIDTH)]

    def forward(self, x):
        y = self.linear(x + self.state[0].detach())
        self.state[0] = y.mean(dim=(0, 1))
        return y


class CountsItsCalls(Quirk):
    def __init__(self):
        super().__init__()
        self.calls = torch.zeros(())

    def forward(self, x):
        self.calls += 1
        return self.linear(x) * (1 + self.calls.item() / 50)


class OwnGenerators(Quirk):
    def __init__(self):
        super().__init__()
        self.generator, self.numbers = torch.Generator().manual_seed(3), random.Random(3)

    def forward(self, x):
        noise = torch.randn(x.shape, generator=self.generator) * self.numbers.random()
        return self.linear(x) + noise * 0.1


class GlobalGenerators(Quirk):
    def forward(self, x):
        return self.linear(x) * (1 + random.random() / 9) + np.random.rand() / 9


class MomentumCopy(Quirk):
    def __init__(self):
        super().__init__()
        self.key = copy.deepcopy(self.linear).requires_grad_(False)

    def forward(self, x):
        self.key.weight.data.mul_(0.9).add_(self.linear.weight.data, alpha=0.1)
        self.key.bias.data = 0.9 * self.key.bias.data + 0.1 * self.linear.bias.data
        return self.linear(x) + self.key(x)


class RescalesInEvalMode(Quirk):
    def forward(self, x):
        if not self.training:
            self.linear.weight.data /= 2
        return self.linear(x)


class AuxiliaryLoss(Quirk):
    def __init__(self):
        super().__init__()
        self.losses = []

    def forward(self, x):
        y = self.linear(x)
        self.losses.append(y.square().mean() / 100)
        return y


class GlobalAuxiliaryLoss(Quirk):
    def forward(self, x):
        y = self.linear(x)
        GLOBAL_LOSSES.append(y.square().mean() / 100)
        return y


class LambdaOverSelf(Quirk):
    def __init__(self):
        super().__init__()
        self.note = lambda x: self.seen.append(float(x.detach().sum()))

    def forward(self, x):
        self.note(x)
        return self.linear(x)


class Hooked(Quirk):
    def __init__(self):
        super().__init__()
        self.linear.register_forward_hook(lambda module, args, y: self.seen.append("forward"))

    def forward(self, x):
        y = self.linear(x)
        if y.requires_grad:
            y.register_hook(lambda gradient: gradient + torch.rand(()) / 999)
            y.grad_fn.register_hook(lambda *gradients: self.seen.append("node"))
        return y


class BackwardHook(Quirk):
    def __init__(self):
        super().__init__()
        self.linear.register_full_backward_hook(lambda *call: self.seen.append("backward"))

    def forward(self, x):
        return self.linear(x)


class RetainsAGradient(Quirk):
    kept = None

    def forward(self, x):
        if self.kept is not None and self.kept.grad is not None:
            x = x + self.kept.grad.sum()
        y = self.linear(x)
        if y.requires_grad:
            y.retain_grad()
        self.kept = y
        return y


class Checkpointed(Quirk):
    is_reentrant = False

    def forward(self, x):
        def inner(x):
            self.seen.append("inner")
            return self.linear(x).tanh()

        return checkpoint(inner, x, use_reentrant=self.is_reentrant)


class CheckpointedReentrantly(Checkpointed):
    is_reentrant = True


class Offloads(Quirk):
    def forward(self, x):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: [t], lambda held: held.pop()):
            return self.linear(x).tanh()


class TorchsOwnState(Quirk):
    def __init__(self):
        super().__init__()
        self.linear = nn.utils.spectral_norm(self.linear)
        self.norm, self.dropout = nn.BatchNorm1d(WIDTH), nn.Dropout(0.3)

    def forward(self, x):
        return self.dropout(self.norm(self.linear(x).transpose(1, 2)).transpose(1, 2))


class Recurrent(Quirk):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(WIDTH, WIDTH, 2, batch_first=True, dropout=0.2)

    def forward(self, x):
        return self.linear(self.rnn(x)[0])


class FrozenInEvalMode(Quirk):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 8, batch_first=True).requires_grad_(False)

    def forward(self, x):
        return self.linear(self.layer.eval()(x.detach())) + x


QUIRKS = [*Quirk.__subclasses__(), CheckpointedReentrantly]


class Tagger(nn.Module):
    def __init__(self, quirks):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.body = nn.Sequential(*(quirk() for quirk in quirks))

    def forward(self, words):
        return self.head(self.body(self.embed(words)))


def train(quirks, seed=0, steps=6, **options):
    """Returns all that the run has left behind. Without options, nothing watches it."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    model, words = Tagger(quirks), torch.randint(0, WORDS, (steps, 5, 7))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.01)
    with ExitStack() as stack:
        watcher = stack.enter_context(watch(model, optimizer, **options)) if options else None
        for step, batch in enumerate(words):
            if watcher:
                watcher.log_batch(ids=range(5 * step, 5 * step + 5))
            loss = cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
            for extra in (GLOBAL_LOSSES, *(getattr(part, "losses", []) for part in model.body)):
                loss = loss + sum(extra)
                extra.clear()
            optimizer.zero_grad()
            loss.backward()
            if watcher:
                watcher.log_loss(loss)
            optimizer.step()
    weights = {name: value.tolist() for name, value in model.state_dict().items()}
    draws = torch.rand(1).item(), random.random(), np.random.rand()
    return weights, [part.seen for part in model.body], draws
