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
