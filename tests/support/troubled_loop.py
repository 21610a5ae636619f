"""A short watched loop that meets a spike and a NaN, and so calls most of our functions."""

import math
import sys
from contextlib import ExitStack

import torch
from torch import nn

from onmt_gradlog import watch
from tests.support import failing
from tests.support.workspace import EVERY_STEP

IDS = torch.randint(7, (5, 4), generator=torch.Generator().manual_seed(0))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(7, 3)
        self.rnn = nn.LSTM(3, 3, num_layers=2, dropout=0.5, batch_first=True)
        self.tags = nn.Linear(3, 7)

    def forward(self, ids):
        return self.tags(self.rnn(self.words(ids))[0])


def train(folder=None, after_setup=lambda stack: None):
    """Step 2 has a spike, and step 3 a NaN, which is skipped."""
    torch.manual_seed(0)
    model = Tagger()
    optimizer = torch.optim.Adam(model.parameters())
    with ExitStack() as stack:
        if folder:
            options = {**EVERY_STEP, "gradlog_cosines": True, "gradlog_on_nonfinite": "skip"}
            watcher = watch(model, optimizer, gradlog_dir=folder, **options)
            after_setup(stack)
            stack.enter_context(watcher)
        for factor in (1, 1e4, math.nan, 1):
            optimizer.zero_grad()
            if folder:
                watcher.log_batch(lengths=[4] * 5)
            loss = nn.functional.cross_entropy(model(IDS).flatten(0, 1), IDS.flatten()) * factor
            loss.backward()
            if folder:
                watcher.log_loss(loss)
                optimizer.step()
                watcher.log_validation(accuracy=1)
            elif not math.isnan(factor):
                optimizer.step()
    return model.state_dict()


def called_functions(folder):
    called = set()
    try:
        train(folder, lambda stack: failing.note_calls(called))
    finally:
        sys.setprofile(None)
    return called
