"""Trainings that need torch alone: a small translation model in a hand-written loop."""

import logging
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from onmt_gradlog import watch
from onmt_gradlog.errors import exit_on_error
from tests.support.workspace import SOURCE_WORDS, TARGET_WORDS, Workspace


def _side():
    return nn.ModuleDict(
        {
            "embeddings": nn.Embedding(len(SOURCE_WORDS) + 2, 16),
            "rnn": nn.LSTM(16, 16, 2, batch_first=True),
        }
    )


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = _side(), _side()
        self.generator = nn.Linear(16, len(TARGET_WORDS) + 2)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -0.3, 0.3)

    def forward(self, source, target):
        _, state = self.encoder.rnn(self.encoder.embeddings(source))
        return self.generator(self.decoder.rnn(self.decoder.embeddings(target), state)[0])


def _ids(lines, words):
    """0 is the padding, and 1 both ends of a line."""
    rows = [
        torch.tensor([1, *(words.index(word) + 2 for word in line.split()), 1]) for line in lines
    ]
    return pad_sequence(rows, batch_first=True)


class Loop(Workspace):
    def train(self, change=None, expect=0, **keys):
        """`change` gets the trainer, as those in `plant.py` do, before the optimizer is made."""

        def run():
            logging.basicConfig(level=logging.INFO, force=True)
            with exit_on_error("loop"):
                self._train(change, **keys)

        return self.start(run).wait(expect)

    def _train(self, change, train_steps=3, optim="sgd", learning_rate=1.0, **options):
        torch.manual_seed(7)
        model, state = Translator(), SimpleNamespace(training_step=1)
        if change:
            change(SimpleNamespace(model=model, optim=state))
        kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[optim]
        optimizer = kind(model.parameters(), learning_rate)
        options = {"max_grad_norm": 5, "gradlog_dir": "model_gradlog", **options}
        with watch(model, optimizer, **options) as watcher:
            for state.training_step in range(options.get("start_step", 1), train_steps + 1):
                ids = torch.randperm(len(self.pairs))[:5].tolist()
                sources, targets = zip(*(self.pairs[number] for number in ids), strict=True)
                source, target = _ids(sources, SOURCE_WORDS), _ids(targets, TARGET_WORDS)
                optimizer.zero_grad()
                watcher.log_batch(ids=ids)
                logits = model(source, target[:, :-1]).flatten(0, 1)
                gold = target[:, 1:].flatten()
                loss = nn.functional.cross_entropy(logits, gold, ignore_index=0)
                loss.backward()
                watcher.log_loss(loss)
                optimizer.step()
