"""Whichever of our functions fails under `watch`, the loop ends with the same weights."""

import math
import sys
from contextlib import ExitStack

import pytest
import torch
from torch import nn

from onmt_gradlog import open_run, watch
from onmt_gradlog.store.writer import RunWriter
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


@pytest.mark.slow
def test_each_function_that_a_step_calls_may_raise(tmp_path):
    called, expected = set(), train()
    try:
        train(tmp_path / "all", lambda stack: failing.note_calls(called))
    finally:
        sys.setprofile(None)
    assert len(called) > 100
    for number, name in enumerate(sorted(called)):

        def fail(stack, name=name):
            stack.enter_context(failing.raising(name))

        found = train(tmp_path / str(number), fail)
        assert all(torch.equal(found[key], expected[key]) for key in expected), name


@pytest.mark.parametrize(
    ("failures", "recorded"), [((2, 4, 6, 8), [1, 3, 5, 7, 9]), ((2, 3, 4), [1])]
)
def test_only_three_failures_in_a_row_end_the_steps(tmp_path, monkeypatch, failures, recorded):
    plain = RunWriter.write_step

    def write_step(writer, row, overview):
        if row.step in failures:
            raise ValueError("planted")
        plain(writer, row, overview)

    monkeypatch.setattr(RunWriter, "write_step", write_step)
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(model, optimizer, gradlog_dir=tmp_path, log_gradients=True):
        for _ in range(9):
            optimizer.zero_grad()
            model(torch.ones(1)).backward()
            optimizer.step()
    assert open_run(tmp_path).steps()["step"].tolist() == recorded
