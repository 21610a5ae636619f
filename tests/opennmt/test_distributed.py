"""Two real gloo ranks on loopback."""

import os
import subprocess
import sys
import uuid

import pytest
import torch

from tests.support.process import Result
from tests.support.project import EVERY_STEP, ROOT

EDITS = """
import torch

def noise(grads, context):
    own = torch.Generator().manual_seed(torch.distributed.get_rank())
    for grad in grads.values():
        grad += 0.01 * torch.randn(grad.shape, generator=own)

def fail(grads, context):
    assert context.step < 2 or torch.distributed.get_rank() == 0, "only here"
"""


def two_ranks(project, scene, expect=0, **keys):
    project.write("own.py", EDITS)
    name = "model" if scene.startswith("ours") else "stock"
    config = project.config(name, world_size=2, gpu_ranks=[0, 1], gpu_backend="gloo", **keys)
    environment = {
        "SCENE": scene,
        "RENDEZVOUS": str(uuid.uuid4()),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])),
    }
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.two_ranks", "-config", config],
        cwd=project.folder,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=240,
    )
    assert done.returncode == expect, done.stdout[-6000:]
    if expect in (2, 3):
        assert "Traceback" not in done.stdout
        assert f"RANK CODES [{expect}, {expect}]" in done.stdout
    return Result(done.returncode, done.stdout)


def test_one_writer_records_the_gradient_after_the_all_reduce(project):
    result = two_ranks(project, "ours none", **EVERY_STEP, accum_count=2)
    two_ranks(project, "stock none", accum_count=2)
    project.assert_same_weights()
    run = project.run()
    assert len(result.lines("gradlog records to")) == len(list(run.path.glob("launch*"))) == 1
    assert run.steps()["normalization"][0] == 2 * 2 * 5
    for step, seen in torch.load(project / "spy.pt").items():
        del seen["lr"]
        torch.testing.assert_close(dict(run.tensors(step)), seen, atol=0, rtol=0)


def test_edits_and_skips_are_the_same_on_all_ranks(project):
    edits = [{"use": "own.py:noise"}, {"use": "autoclip"}]
    two_ranks(project, "ours nan", gradlog_edits=edits, gradlog_on_nonfinite="skip")
    first, second = (torch.load(project / f"ours-rank-{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert project.run().steps()["skipped"].tolist() == [False, True, False]


@pytest.mark.core
def test_a_nan_on_one_rank_stops_all_with_3(project):
    result = two_ranks(project, "ours nan", log_gradients=True, expect=3)
    assert len(result.lines("The last finite weights are in model_step_1.pt")) == 1
    assert all(weight.isfinite().all() for weight in project.weights(step=1).values())
    assert [(f.step, f.name) for f in project.run().findings()] == [(2, "encoder.rnn.bias_ih_l0")]


def test_a_mistake_that_one_rank_meets_stops_all_with_2(project):
    result = two_ranks(project, "ours none", log_gradients=True, gradlog_dir="train.src", expect=2)
    assert len(result.lines("train.src is a file")) == 1
    result = two_ranks(project, "ours none", gradlog_edits=[{"use": "own.py:fail"}], expect=2)
    assert result.lines("failed at step 2")[0].endswith("AssertionError: only here")


def test_a_rank_that_dies_fails_the_parent(project):
    two_ranks(project, "ours death", log_gradients=True, expect=1)
    assert project.run().steps()["step"].tolist() == [1, 2]
