"""One step of a tiny regression, for the tests of `watch`."""

import torch
from torch import nn

X = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def step(model, *optimizers, factor=1.0, watcher=None):
    model.zero_grad()
    loss = (model(X) - X).square().mean() * factor
    loss.backward()
    if watcher:
        watcher.log_loss(loss)
    norm = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).norm()
    for optimizer in optimizers:
        optimizer.step()
    return norm.item()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.cell = nn.LSTM(4, 4, 2), nn.GRUCell(4, 4)

    def forward(self, x):
        return self.cell(self.rnn(x[None])[0][0])
