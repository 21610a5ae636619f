"""On a GPU. Each run is a new process, since CUDA does not survive a fork."""

import subprocess
import sys

import pytest
import torch

from onmt_gradlog import open_run
from tests.support import slow
from tests.support.project import MODELS
from tests.support.workspace import EVERY_STEP, PROBES

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")

GPU = {"world_size": 1, "gpu_ranks": [0]}


def command(project, module, *arguments):
    script = "import torch; torch.backends.cudnn.allow_tf32 = False\n"
    script += f"from onmt_gradlog.cli.{module} import main; main()"
    subprocess.run([sys.executable, "-c", script, *arguments], cwd=project.folder, check=True)


def first_step(project, name, **keys):
    keys = {**EVERY_STEP, **PROBES, "dropout": 0.0, "attention_dropout": 0.0, **keys}
    command(project, "train", "-config", project.config(name, self_attn_type="scaled-dot", **keys))
    return project.run(name)


@pytest.mark.parametrize("model", ["bilstm-bridge", "bigru-fused", "lstm-fused", "transformer"])
def test_a_gpu_records_what_the_cpu_does(project, model):
    cpu = first_step(project, "cpu", **MODELS[model])
    gpu = first_step(project, "gpu", **MODELS[model], **GPU)
    torch.testing.assert_close(dict(gpu.tensors(1)), dict(cpu.tensors(1)), atol=1e-4, rtol=1e-3)
    for source in ("batch", "probe"):
        for found, expected in zip(gpu.sentences(1, source), cpu.sentences(1, source), strict=True):
            torch.testing.assert_close(found.states, expected.states, atol=1e-4, rtol=1e-3)
    name = "generator.weight"
    slow.assert_statistics(
        slow.by_name(gpu.scalars("grad").query("step == 1"))[name], gpu.tensors(1)[f"grad/{name}"]
    )
    slow.assert_histogram(gpu.histogram(1, "grad", name), gpu.tensors(1)[f"grad/{name}"])


def test_fp16_gradients_are_true_scale(project):
    # A rate of 0 keeps both runs on the same weights while the scaler finds its scale.
    keys = {**GPU, "learning_rate": 0, "train_steps": 10}
    full, half = (
        first_step(project, "full", **keys),
        first_step(project, "half", model_dtype="fp16", **keys),
    )
    last = half.steps().query("not skipped").iloc[-1]
    assert last["loss_scale"] > 1
    step = int(last["step"])
    assert last["grad_norm"] == pytest.approx(full.steps()["grad_norm"][step - 1], rel=0.02)
    found, expected = (run.sentences(step)[0].states["encoder.l0.dh"] for run in (half, full))
    assert (found - expected).norm() < 0.05 * expected.norm()


def test_trace_on_a_gpu(project):
    project.stock(name="model")
    for device in ("cpu", "cuda"):
        files = "-model model_step_3.pt -src probe.src -tgt probe.tgt -flow"
        command(project, "main", "trace", *files.split(), "-output", device, "-device", device)
    cpu, gpu = open_run(project / "cpu"), open_run(project / "cuda")
    torch.testing.assert_close(dict(gpu.tensors(3)), dict(cpu.tensors(3)), atol=1e-4, rtol=1e-3)
    assert gpu.flow(3)["norm"].tolist() == pytest.approx(cpu.flow(3)["norm"].tolist(), rel=1e-3)
