"""A plain loop whose steps are short, so that the cost of `watch` shows most."""

from contextlib import ExitStack

import torch
from torch import nn

import onmt_gradlog

WORDS, UNITS, ROWS, TOKENS = 100, 64, 32, 20


def train(folder: str, steps: int, is_watched: bool) -> None:
    """A 2×64 LSTM learns to name the token before the one that it has just read."""
    torch.manual_seed(0)
    model = nn.ModuleDict(
        {
            "embedding": nn.Embedding(WORDS, UNITS),
            "rnn": nn.LSTM(UNITS, UNITS, 2, batch_first=True),
            "head": nn.Linear(UNITS, WORDS),
        }
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    with ExitStack() as stack:
        if is_watched:
            watcher = onmt_gradlog.watch(model, optimizer, log_all=True, gradlog_dir=folder)
            stack.enter_context(watcher)
        for _ in range(steps):
            tokens = torch.randint(WORDS, (ROWS, TOKENS + 1))
            states, _ = model["rnn"](model["embedding"](tokens[:, 1:]))
            logits = model["head"](states)
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, :-1].flatten())
            optimizer.zero_grad()
            loss.backward()
            if is_watched:
                watcher.log_loss(loss)
            optimizer.step()


def train_with_spikes(folder: str, steps: int, interval: int) -> None:
    """At every `interval` steps, one sample has features that are a thousand times too large."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with onmt_gradlog.watch(model, optimizer, None, 1, log_all=True, gradlog_dir=folder) as watcher:
        for step in range(1, steps + 1):
            features = torch.randn(ROWS, 8)
            labels = features[:, :4].argmax(dim=1)
            if step % interval == 0:
                features[0] *= -1000
            watcher.log_batch(ids=torch.randint(1_000_000, (ROWS,)))
            loss = nn.functional.cross_entropy(model(features), labels)
            optimizer.zero_grad()
            loss.backward()
            watcher.log_loss(loss)
            optimizer.step()
