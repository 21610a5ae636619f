"""The rules on a model's wiring and on its learning. Each fault stands beside its healthy twin."""

import math

import pytest
import torch
from torch import distributed, nn

from onmt_gradlog import open_run, watch
from tests.support.process import on_ranks

# Each token is the one before it plus 1 or 2, so that there is something to learn.
_STEPS = torch.randint(1, 3, (4000, 9), generator=torch.Generator().manual_seed(0))
LINES = (_STEPS.cumsum(dim=1) + torch.arange(4000)[:, None]) % 12


class LanguageModel(nn.Module):
    def __init__(self, kind="lstm", is_masked=True, batch_first=True, bias=0.0):
        super().__init__()
        self.kind, self.is_masked = kind, is_masked
        self.embed, self.dropout, self.head = (
            nn.Embedding(12, 16),
            nn.Dropout(0.1),
            nn.Linear(16, 12),
        )
        if kind == "lstm":
            self.body = nn.LSTM(16, 16, batch_first=batch_first)
        elif kind == "transformer":
            self.body = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
        else:
            self.body = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))
            self.norm = nn.BatchNorm1d(16) if kind == "batch-norm" else nn.Identity()
            nn.init.constant_(self.body[0].bias, bias)

    def forward(self, tokens):
        states = self.dropout(self.embed(tokens))
        if self.kind == "lstm":
            return self.head(self.body(states)[0])
        if self.kind == "transformer":
            future = torch.ones(8, 8, dtype=torch.bool).triu(1)
            return self.head(self.body(states, future if self.is_masked else None))
        return self.head(self.norm(self.body(states).transpose(1, 2)).transpose(1, 2))


def train(folder, steps=12, lr=0.02, decay=1.0, clears=None, eval_from=None, **model_keys):
    torch.manual_seed(0)
    model = LanguageModel(**model_keys)
    optimizer = torch.optim.Adam(model.parameters(), lr)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, decay)
    with watch(model, optimizer, log_all=True, gradlog_every=10, gradlog_dir=folder) as watcher:
        watcher.log_validation(loss=2.5)
        for step, ids in enumerate(torch.arange(steps * 16).view(steps, 16) % len(LINES), 1):
            model.train(step < (eval_from or math.inf))
            (clears or torch.optim.Optimizer.zero_grad)(optimizer)
            watcher.log_batch(ids=ids)
            logits = model(LINES[ids, :-1])
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), LINES[ids, 1:].flatten())
            loss.backward()
            watcher.log_loss(loss)
            optimizer.step()
            schedule.step()
    return open_run(folder)


CASES = {
    "future_leak": ({"kind": "transformer", "is_masked": False}, {"kind": "transformer"}),
    "rows_mixed": ({"batch_first": False}, {"kind": "batch-norm"}),
    "stale_gradients": (
        {"clears": lambda optimizer: None},
        {"clears": lambda optimizer: optimizer.zero_grad(set_to_none=False)},
    ),
    "eval_mode": ({"eval_from": 5}, {"eval_from": 12}),
    "dead_units": ({"kind": "mlp", "bias": -9, "steps": 30}, {"kind": "mlp", "steps": 30}),
    "not_learning": ({"lr": 1e-7, "steps": 105}, {"lr": 3e-4, "steps": 105}),
}


@pytest.mark.parametrize("rule", CASES)
def test_a_fault_is_the_verdict_and_its_twin_gets_no_finding(tmp_path, rule):
    faulty, healthy = CASES[rule]
    run = train(tmp_path / "faulty", **faulty)
    (finding,) = [finding for finding in run.findings() if finding.rule == rule]
    assert run.verdict().startswith(finding.summary)
    run = train(tmp_path / "healthy", **healthy)
    assert run.findings() == [] and run.verdict().startswith("No problem found")


def test_a_rate_that_decays_away_is_named_and_an_ordinary_decay_is_not(tmp_path):
    assert "the learning rate has decayed to" in train(tmp_path / "a", 60, decay=0.5).verdict()
    assert train(tmp_path / "b", 60, decay=0.95).findings() == []


@pytest.mark.parametrize(("growth", "fires"), [(1.3, True), (1.02, False)])
def test_a_layers_output_that_keeps_growing(tmp_path, growth, fires):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with watch(model, optimizer, log_all=True, gradlog_state_every=2, gradlog_dir=tmp_path):
        for _ in range(50):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
            model[0].weight.data *= growth
    found = [f.name for f in open_run(tmp_path).findings() if f.rule == "activations_growing"]
    assert found == (["0"] if fires else [])


def told(folder, losses, validation=(), rates=None):
    """The findings of a loop with these losses, and with an accuracy every 10 steps."""
    model, scores = nn.Linear(1, 1, bias=False), iter(validation)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(model, optimizer, log_gradients=True, gradlog_dir=folder) as watcher:
        for step, loss in enumerate(losses, 1):
            optimizer.param_groups[0]["lr"] = rates(step) if rates else 0.1
            model.weight.grad = torch.ones(1, 1)
            watcher.log_loss(loss)
            optimizer.step()
            if validation and step % 10 == 0:
                watcher.log_validation(accuracy=next(scores))
    return open_run(folder).findings()


@pytest.mark.parametrize(("late_loss", "steps"), [(3.1, [52]), (0.05, [])])
def test_a_loss_that_jumps_from_near_zero(tmp_path, late_loss, steps):
    losses = [0.003 + 3.3 * 0.7**step for step in range(51)] + [late_loss]
    assert [(f.rule, f.step) for f in told(tmp_path, losses)] == [("spike", s) for s in steps]


def test_validation_tells_diverging_from_overfitting_and_from_noise(tmp_path):
    falling = [2 - step / 50 for step in range(70)]
    turning = falling[:30] + [1.4 + step / 50 for step in range(40)]
    worse, noisy = [20, 35, 46, 38, 30, 22, 18], [20, 35, 46, 43, 45, 42, 44]
    (finding,) = told(tmp_path / "a", turning, worse, rates=lambda step: step / 1000)
    assert finding.rule == "diverging"
    assert "46 at step 30" in finding.message and "Set lr: 0.03" in finding.message
    (finding,) = told(tmp_path / "b", falling, worse)
    assert finding.rule == "overfitting" and "best at step 30" in finding.message
    assert told(tmp_path / "c", falling, noisy) == []


@pytest.mark.parametrize(("is_wrapped", "rules"), [(False, ["ranks_differ"]), (True, [])])
def test_ranks_that_never_share_their_gradients(tmp_path, is_wrapped, rules):
    def work():
        torch.manual_seed(0)
        inner = nn.Linear(4, 4)
        model = nn.parallel.DistributedDataParallel(inner)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with watch(model, optimizer, log_gradients=True):
            rows = torch.eye(4) + distributed.get_rank()
            (model if is_wrapped else inner)(rows).square().sum().backward()
            optimizer.step()

    on_ranks(work, tmp_path, 2)
    assert [finding.rule for finding in open_run(tmp_path / "gradlog").findings()] == rules


@pytest.mark.parametrize(("late_loss", "rules"), [(2.5, []), (3.7, ["spike"])])
def test_a_converged_loss_spikes_when_it_is_worse_than_at_the_start(tmp_path, late_loss, rules):
    model = nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(model, optimizer, log_gradients=True, gradlog_dir=tmp_path) as watcher:
        for loss in [0.1 + 2.7 * 0.9**step for step in range(100)] + [late_loss]:
            model.weight.grad = torch.ones(1, 1)
            watcher.log_loss(loss)
            optimizer.step()
    assert [finding.rule for finding in open_run(tmp_path).findings()] == rules
