"""A hand-written training loop under `watch`, in which a fault can be switched on by its name."""

import random
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import onmt_gradlog

from .corpus_faults import Pairs

PADDING, START = 0, 1
BATCH_SIZE, LONGEST = 32, 300


class LanguageModel(nn.Module):
    """Predicts each next token with an LSTM, a Transformer or a feed-forward network."""

    def __init__(self, kind: str, words: int, size: int, fault: str) -> None:
        super().__init__()
        self.kind, self.fault = kind, fault
        self.embedding = nn.Embedding(words, size)
        self.dropout = nn.Dropout(0.1)
        self.body: Any
        if kind == "lstm":
            self.body = nn.LSTM(size, size, 2, batch_first=fault != "batch_first")
        elif kind == "transformer":
            self.positions = nn.Embedding(LONGEST, size)
            layer = nn.TransformerEncoderLayer(size, 4, 2 * size, batch_first=True)
            self.body = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        else:
            self.body = nn.Sequential(
                nn.Linear(size, 2 * size), nn.ReLU(), nn.Linear(2 * size, size)
            )
            if fault == "negative_bias":
                nn.init.constant_(self.body[0].bias, -5)
        self.norm = nn.BatchNorm1d(size) if fault == "none_but_batch_norm" else None
        self.extra = [nn.Linear(size, size)] if fault == "plain_list" else []
        self.head = nn.Linear(size, words)

    def forward(self, tokens: Tensor) -> Tensor:
        states, time = self.dropout(self.embedding(tokens)), tokens.shape[1]
        if self.kind == "lstm":
            states = self.body(states)[0]
        elif self.kind == "transformer":
            future = torch.ones(time, time, dtype=torch.bool).triu(1)
            states = states + self.positions(torch.arange(time))
            states = self.body(states, mask=None if self.fault == "no_mask" else future)
        else:
            states = self.body(states)
        if self.norm:
            states = self.norm(states.transpose(1, 2)).transpose(1, 2)
        for layer in self.extra:
            states = layer(states)
        return self.head(states.detach() if self.fault == "detach" else states)


def train(
    pairs: Pairs,
    folder: Path,
    size: int,
    seed: int,
    kind: str = "lstm",
    fault: str = "",
    lr: float = 0.003,
    train_steps: int = 300,
) -> None:
    """On the corpus's targets."""
    torch.manual_seed(seed)
    ids: dict[str, int] = {}
    lines = [[ids.setdefault(word, len(ids) + 2) for word in target.split()] for _, target in pairs]
    samples = [torch.tensor([START, *line[: LONGEST - 2], START]) for line in lines]
    model = LanguageModel(kind, len(ids) + 2, size, fault)
    trained = model.head if fault == "optimizer_lacks_layers" else model
    optimizer = torch.optim.Adam(trained.parameters(), lr)
    decay = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9 if fault == "decay_each_step" else 1)
    order = [i % len(samples) for i in range(train_steps * BATCH_SIZE)]
    random.Random(seed).shuffle(order)

    def loss_of(rows: list[int]) -> Tensor:
        batch = pad_sequence([samples[row] for row in rows], batch_first=True)
        logits = model(batch[:, :-1])
        if fault == "log_of_zero" and step == 60:
            logits = logits.relu().log()
        gold = batch[:, 1:].flatten()
        return nn.functional.cross_entropy(logits.flatten(0, 1), gold, ignore_index=PADDING)

    with onmt_gradlog.watch(model, optimizer, log_all=True, gradlog_dir=folder) as watcher:
        for step in range(1, train_steps + 1):
            rows = order[(step - 1) * BATCH_SIZE : step * BATCH_SIZE]
            watcher.log_batch(ids=rows)
            loss = loss_of(rows)
            if fault != "no_zero_grad":
                optimizer.zero_grad()
            loss.backward()
            watcher.log_loss(loss)
            optimizer.step()
            decay.step()
            if step % 50 == 0:
                model.eval()
                with torch.no_grad():
                    watcher.log_validation(loss=loss_of(list(range(200))))
                model.train(fault != "stays_in_eval_mode")
