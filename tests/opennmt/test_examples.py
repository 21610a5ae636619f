"""`run_train.sh` on the example configs, as a user runs it. Healthy runs give no finding."""

import os
import subprocess
from pathlib import Path

import pytest

from onmt_gradlog import open_run
from tests.support.workspace import ROOT

pytestmark = pytest.mark.skipif(
    not (Path(os.environ.get("GRADLOG_VENV", ROOT / ".venv")) / "bin/onmt-gradlog").exists(),
    reason="needs the environment that tests/run.sh builds",
)


def run_train(folder, *arguments, expect=0):
    command = [ROOT / "run_train.sh", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == expect, done.stderr[-6000:]
    return done.stdout


@pytest.mark.parametrize(
    ("config", "run", "loss_falls_to"),
    [
        ("demo", "demo/model_gradlog", 0.02),
        ("gru-accumulation", "gru/model_gradlog", 0.3),
        ("transformer", "transformer/model_gradlog", 0.3),
        ("everything", "everything/record", 0.6),
    ],
)
def test_the_examples_learn_and_give_no_finding(tmp_path, config, run, loss_falls_to):
    output = run_train(tmp_path, ROOT / f"configs/{config}.yaml")
    record = open_run(tmp_path / "runs" / run)
    loss = record.steps()["loss"]
    assert loss[-20:].mean() < loss_falls_to * loss[0]
    assert record.findings() == []
    assert "Findings: none" in output
    assert list(Path(output.split("--logdir ")[1].split("\n")[0]).rglob("*tfevents*"))
    assert output.splitlines()[-1].startswith(f"Wrote {record.path / 'report.html'}")


def test_a_users_config_gets_only_its_missing_vocabulary_and_a_report_on_a_stop(project):
    (project / "vocab.tgt").unlink()
    project.write("vocab.src", "a\t1\n")
    project.write("own.py", "def spoil(grads, context):\n    grads['generator.bias'] /= 0\n")
    config = project.config("my model", gradlog_edits=[{"use": "own.py:spoil"}])
    output = run_train(project.folder, config, "-gradlog_dir", "my runs/a", expect=3)
    assert project.read("vocab.src") == "a\t1\n"
    assert "größer\t" in project.read("vocab.tgt")
    assert "nonfinite at step 1: generator.bias" in output
    assert (project / "my runs/a/report.html").exists()
