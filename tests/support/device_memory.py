"""Small trainings on the stand-in device, each with another peak of memory."""

import gc
from contextlib import nullcontext

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from onmt_gradlog import watch
from tests.support.far_device import DEVICE, counted_memory, far_device

WIDTH = 128


class Block(nn.Module):
    def __init__(self, has_lora):
        super().__init__()
        self.wide = nn.Sequential(nn.Linear(WIDTH, 512), nn.ReLU(), nn.Linear(512, WIDTH))
        self.wide.requires_grad_(not has_lora)
        self.lora = nn.Sequential(nn.Linear(WIDTH, 2), nn.Linear(2, WIDTH))

    def forward(self, x):
        return x + self.wide(x) + self.lora(x)


class Model(nn.Module):
    def __init__(self, words, has_lora, checkpoints):
        super().__init__()
        self.embed, self.head = nn.Embedding(words, WIDTH), nn.Linear(WIDTH, words)
        self.requires_grad_(not has_lora)
        self.blocks = nn.ModuleList(Block(has_lora) for _ in range(3))
        self.checkpoints = checkpoints

    def forward(self, words):
        x = self.embed(words)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        return self.head(x)


CASES = {
    "Adam, mostly weights": {},
    "Adam, clipped by the loop": {"clips": True},
    "SGD, mostly activations": {"rows": 96, "optimizer": torch.optim.SGD},
    "A large vocabulary, with accumulation": {"words": 3000, "rows": 32, "accumulation": 3},
    "LoRA": {"has_lora": True},
    "LoRA with gradient checkpointing": {"has_lora": True, "checkpoints": True, "rows": 16},
}


def train(
    cap=None,
    options=None,
    optimizer=torch.optim.Adam,
    words=200,
    rows=4,
    accumulation=1,
    has_lora=False,
    checkpoints=False,
    clips=False,
):
    """Returns the peak in bytes, and the weights. Past `cap` bytes the device raises."""
    gc.collect()
    torch.manual_seed(0)
    model = Model(words, has_lora, checkpoints)
    batches = torch.randint(0, words, (6, accumulation, rows, 13))
    with far_device(), counted_memory(cap) as memory:
        model.to(DEVICE)
        optimizer = optimizer([p for p in model.parameters() if p.requires_grad], 0.001)
        with watch(model, optimizer, **options) if options else nullcontext() as watcher:
            for step in batches:
                for batch in step:
                    if watcher:
                        watcher.log_batch(ids=range(rows))
                    given, gold = batch[:, :-1].to(DEVICE), batch[:, 1:].flatten().to(DEVICE)
                    loss = cross_entropy(model(given).flatten(0, 1), gold)
                    loss.backward()
                    if watcher:
                        watcher.log_loss(loss)
                if clips:
                    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        return memory.peak, [weight.detach().cpu() for weight in model.parameters()]
