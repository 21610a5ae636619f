"""`watch` under `fully_shard`, against the full tensors."""

from functools import partial

import pytest
import torch
from torch import distributed, nn

from onmt_gradlog import GradlogError, NonFiniteGradient, open_run, watch
from tests.support import slow
from tests.support.process import on_ranks

fsdp = pytest.importorskip("torch.distributed.fsdp")
pytestmark = pytest.mark.skipif(not hasattr(fsdp, "fully_shard"), reason="needs torch 2.6")


class Tagger(nn.Module):
    """Seven rows give uneven shards, and one row an empty shard."""

    def __init__(self):
        super().__init__()
        self.first, self.cell, self.last = nn.Linear(4, 7), nn.GRUCell(7, 3), nn.Linear(3, 1)

    def forward(self, rows):
        return self.last(self.cell(self.first(rows), rows[:, :3]))


def sharded():
    torch.manual_seed(0)
    model = Tagger()
    fsdp.fully_shard(model, mesh=distributed.init_device_mesh("cpu", (2,)))
    return model, torch.optim.Adam(model.parameters(), 0.1)


def train(options, nan_step=None):
    """Returns the full tensors of each step. Without `options`, the loop clips by itself."""
    model, optimizer = sharded()
    watcher = options and watch(model, optimizer, max_grad_norm=0.05, **options)
    torch.manual_seed(distributed.get_rank())
    named, seen = dict(model.named_parameters()), {}
    for step in (1, 2, 3):
        optimizer.zero_grad()
        model(torch.randn(5, 4)).square().mean().backward()
        if step == nan_step and distributed.get_rank() == 1:
            model.first.bias.grad.to_local()[0] = torch.nan
        now = seen[step] = {"grad": {n: p.grad.full_tensor().clone() for n, p in named.items()}}
        now["weight"] = {n: p.detach().full_tensor().clone() for n, p in named.items()}
        if not watcher:
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        try:
            optimizer.step()
        except NonFiniteGradient:
            break
        now["applied_grad"] = {n: p.grad.full_tensor().clone() for n, p in named.items()}
        now["update"] = {n: p.detach().full_tensor() - now["weight"][n] for n, p in named.items()}
    if watcher:
        watcher.close()
    return seen


def test_every_statistic_is_that_of_the_full_tensor(tmp_path):
    options = {"log_all": True, "gradlog_histogram_every": 1}
    (seen, _), log = on_ranks(partial(train, options), tmp_path, 2)
    (expected, _), _ = on_ranks(partial(train, None), tmp_path, 2)
    torch.testing.assert_close(seen, expected, atol=0, rtol=0)
    assert not log.lines("gradlog lost")
    run = open_run(tmp_path / "gradlog")
    for step, kinds in expected.items():
        for kind, tensors in kinds.items():
            found = slow.by_name(run.scalars(kind).query("step == @step"))
            for name, tensor in tensors.items():
                slow.assert_statistics(found[name], tensor)
                slow.assert_histogram(run.histogram(step, kind, name), tensor)
        gradients = kinds["grad"]
        norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm().item()
        assert run.steps()["grad_norm"][step - 1] == pytest.approx(norm, rel=1e-5)
        gates = run.scalars("grad", "cell.weight_hh.*", level="slice").query("step == @step")
        by_gate = [part.norm().item() for part in gradients["cell.weight_hh"].chunk(3)]
        assert gates["value"].tolist() == pytest.approx(by_gate, rel=1e-5)
    assert run.findings() == []


@pytest.mark.parametrize(("policy", "steps"), [("stop", 2), ("skip", 3)])
def test_a_nan_in_one_shard_stops_or_skips_both_ranks(tmp_path, policy, steps):
    options = {"log_gradients": True, "gradlog_on_nonfinite": policy}
    results, _ = on_ranks(partial(train, options, nan_step=2), tmp_path, 2)
    assert [len(seen) for seen in results] == [steps, steps]
    assert all(weight.isfinite().all() for weight in results[0][steps]["weight"].values())
    (finding,) = open_run(tmp_path / "gradlog").findings()
    assert (finding.rule, finding.step, finding.name) == ("nonfinite", 2, "first.bias")


def test_what_needs_whole_tensors_is_refused_by_name(tmp_path):
    def attempt():
        with pytest.raises(GradlogError, match="gradlog_edits needs whole tensors"):
            watch(*sharded(), gradlog_edits=[{"use": "scale", "options": {"factor": 2}}])
        model = fsdp.FullyShardedDataParallel(Tagger(), device_id=torch.device("cpu"))
        with pytest.raises(GradlogError, match="FSDP 1"):
            watch(model, torch.optim.SGD(model.parameters(), 0.1), log_all=True)

    on_ranks(attempt, tmp_path, 2)
    assert not (tmp_path / "gradlog").exists()
