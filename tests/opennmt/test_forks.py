"""Forks: their own trainers, and each patch on a copy of the release that it names."""

import filecmp
import os
import shutil
import subprocess
import sys

import onmt.trainer
import pytest
import torch

from onmt_gradlog.opennmt import GradlogTrainer
from tests.support.plant import on_model, on_trainer
from tests.support.process import Result
from tests.support.project import release_folder
from tests.support.workspace import EVERY_STEP, ROOT, SWITCHES

PATCHES = sorted(path.stem for path in (ROOT / "patches").glob("*.patch"))
HIDE_US = "import sys; sys.modules['onmt_gradlog'] = None\n"


class ForkTrainer(onmt.trainer.Trainer):
    def _gradient_accumulation(self, batches, normalization, *stats):
        super()._gradient_accumulation(batches, 3 * normalization, *stats)
        for parameter in self.model.parameters():
            parameter.data *= 0.9


@pytest.mark.core
def test_a_forks_trainer_keeps_its_behaviour(project):
    fork = on_trainer(lambda trainer: setattr(trainer, "__class__", ForkTrainer))
    project.train(**EVERY_STEP, prepare=fork)
    project.stock(prepare=fork)
    project.assert_same_weights()
    assert project.run().state_steps == [1, 2, 3]


@pytest.mark.parametrize("has_softmax", [False, True])
def test_a_forks_loss_is_checked(project, has_softmax):
    def add_softmax(model):
        model.generator.register_forward_hook(lambda _, given, scores: scores.softmax(-1))

    project.train(log_gradients=True, prepare=on_model(add_softmax) if has_softmax else None)
    outcomes = project.run().checks().set_index("rule")["outcome"]
    assert outcomes["double_softmax"] == ("failed" if has_softmax else "passed")
    assert outcomes["loss_broadcast"] == "passed"


@pytest.mark.core
def test_a_fork_can_build_our_trainer_itself(project):
    class Both(GradlogTrainer, ForkTrainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs, gradlog=SWITCHES)

    def use(trainer):
        return lambda: [setattr(home, "Trainer", trainer) for home in (onmt, onmt.trainer)]

    project.stock(name="model", prepare=use(Both))
    project.stock(prepare=use(ForkTrainer))
    project.assert_same_weights()
    assert project.run().sentences(1)[0].tgt[-1] == "</s>"


def copy_of(project, version):
    return shutil.copytree(
        release_folder(version) / "onmt",
        project / f"fork-{version}/onmt",
        ignore=shutil.ignore_patterns("__pycache__"),
    ).parent


def patched(project, patch):
    fork = copy_of(project, patch.split("-")[0])
    subprocess.run(["git", "apply", ROOT / f"patches/{patch}.patch"], cwd=fork, check=True)
    return fork


def python(project, fork, script, expect=0):
    path = os.pathsep.join([str(fork), str(release_folder(fork.name.removeprefix("fork-")))])
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=project.folder,
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == expect, done.stdout[-6000:]
    return Result(done.returncode, done.stdout)


def call(command, arguments):
    module = f"onmt.bin.{command}"
    return f"import sys, {module}; sys.argv[1:] = {arguments.split()}; {module}.main()\n"


@pytest.mark.parametrize("tool", [["git", "apply"], ["patch", "-p1", "--fuzz=0", "-i"]])
@pytest.mark.parametrize("patch", PATCHES)
def test_each_patch_applies_and_reverses(project, patch, tool):
    version = patch.split("-")[0]
    fork, original = copy_of(project, version), release_folder(version)

    def changed():
        files = [str(path.relative_to(fork)) for path in fork.rglob("*") if path.is_file()]
        _, different, extra = filecmp.cmpfiles(fork, original, files, shallow=False)
        return different + extra

    subprocess.run([*tool, ROOT / f"patches/{patch}.patch"], cwd=fork, check=True)
    assert changed() != []
    subprocess.run([*tool, ROOT / f"patches/{patch}.patch", "-R"], cwd=fork, check=True)
    assert changed() == []


@pytest.mark.parametrize("version", ["3.5.1", "3.0.4", "2.3.0"])
def test_a_patched_onmt_train_records_and_still_trains_without_us(project, version):
    fork = patched(project, f"{version}-gradlog")
    keys = {**SWITCHES, "rnn_size": 16}
    script = call("train", f"-config {project.config(**keys)}") + HIDE_US
    script += call("train", f"-config {project.config('stock', **keys)}")
    script += """
import torch
ours, theirs = (torch.load(f"{n}_step_3.pt", weights_only=False) for n in ("model", "stock"))
torch.testing.assert_close(ours["model"], theirs["model"], atol=0, rtol=0)
"""
    python(project, fork, script)
    assert len(project.run().steps()) == 3
    assert not (project / "stock_gradlog").exists()


def test_a_patched_onmt_train_of_1_x_records_and_still_trains_without_us(project):
    sides = "-train_src train.src -train_tgt train.tgt -save_data shards"
    flags = "-data shards -rnn_size 8 -word_vec_size 8 -train_steps 3 -seed 1 -save_model"
    script = call("preprocess", sides) + call("train", f"{flags} model -log_all")
    script += (  # Or stock could not open its own shards.
        "import torch; from onmt_gradlog.opennmt.installed import GENERATION\n"
        "torch.serialization.add_safe_globals(GENERATION.checkpoint_classes())\n"
    )
    script += HIDE_US + call("train", f"{flags} stock")
    python(project, patched(project, "1.2.0-gradlog"), script)
    assert len(project.run().steps()) == 3
    assert (project / "stock_step_3.pt").exists() and not (project / "stock_gradlog").exists()


def test_0_9_is_refused_with_its_reason(project):
    script = "import onmt; onmt.__version__ = '0.9.0'\n"
    script += "from onmt_gradlog.cli.train import main; main()"
    result = python(project, copy_of(project, "1.2.0"), script, expect=2)
    assert result.lines("0.9 and earlier cannot run on any torch")


def test_truncated_bptt_steps_as_the_last_release_where_it_worked(project):
    keys = {"truncated_decoder": 4, "train_steps": 5, "dropout": 0.0, "batch_size": 64}
    script = "from onmt_gradlog.cli.train import main; import sys; sys.argv[1:] = %r; main()"
    # Both start from the same weights, since the releases draw them differently.
    python(project, copy_of(project, "3.1.1"), call("train", f"-config {project.config('start')}"))
    keys |= {**EVERY_STEP, "train_from": "start_step_3.pt", "reset_optim": "all"}
    keys |= {"override_opts": True, "self_attn_type": "scaled-dot"}
    python(project, project / "fork-3.1.1", script % ["-config", project.config("old", **keys)])
    fork = patched(project, "3.5.1-truncated-bptt")
    assert not python(project, fork, script % ["-config", project.config(**keys)]).lines("crash")

    run, old = project.run(), project.run("old")
    assert len(run.steps()) == len(old.steps()) == 9  # Three batches of three chunks.
    assert run.steps()["tokens"].tolist() == old.steps()["tokens"].tolist()
    torch.testing.assert_close(dict(run.tensors(9)), dict(old.tensors(9)), atol=1e-4, rtol=1e-3)


def test_with_safe_load_stock_opens_our_checkpoints_where_we_are_absent(project):
    project.train(**EVERY_STEP, gradlog_edits=[{"use": "grokfast", "history": 1}])
    script = (
        HIDE_US
        + call("train", "-config model.yaml -train_from model_step_3.pt -train_steps 4")
        + call("translate", "-model model_step_4.pt -src probe.src -output out.txt -max_length 5")
        + call("average_models", "-models model_step_3.pt model_step_4.pt -output mean.pt")
        + call("release_model", "--model mean.pt --output released.pt")
    )
    fork = patched(project, "3.5.1-safe-load")
    python(project, fork, script.replace("-config model.yaml", f"-config {project.config()}"))
    assert len(project.read("out.txt").splitlines()) == 3
    assert (project / "released.pt").exists()


def test_a_release_without_the_seam_is_refused(project):
    fork = copy_of(project, "3.5.1")
    trainer = fork / "onmt/trainer.py"
    trainer.write_text(trainer.read_text().replace("_gradient_accumulation", "_accumulate"))
    result = python(project, fork, "from onmt_gradlog.cli.train import main; main()", expect=2)
    assert result.lines("lacks onmt.trainer.Trainer._gradient_accumulation")
