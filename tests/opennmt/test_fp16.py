"""Real fp16 autocast with a loss scaler."""

import pytest
import torch

from tests.support.plant import loss_scaler, nan_output, needs_cpu_scaler, on_trainer, real_fp16
from tests.support.project import MODELS
from tests.support.workspace import PROBES, SWITCHES

pytestmark = needs_cpu_scaler


@pytest.mark.parametrize("model", ["lstm", "transformer"])
def test_an_overflow_passes_its_sample_on_and_training_is_stocks(project, model):
    keys = {
        **MODELS[model],
        "train_steps": 7,
        "learning_rate": 1e-6,
        "gradlog_ignore": ["bad_schedule", "bad_initialization"],
        "dropout": 0.0,
        "attention_dropout": 0.0,
    }
    ours = {**SWITCHES, **PROBES, "gradlog_every": 100, "gradlog_state_every": 100}
    project.train(prepare=on_trainer(real_fp16(2.0**18)), **ours, **keys)
    project.stock(prepare=on_trainer(real_fp16(2.0**18)), **keys)
    project.assert_same_weights(step=7)
    project.train(name="fp32", **ours | {"gradlog_every": 1, "gradlog_state_every": 1}, **keys)

    run, full = project.run(), project.run("fp32")
    first = int(run.steps().query("not skipped")["step"].iloc[0])
    assert run.scalars()["step"].unique().tolist() == run.state_steps == [first] != [1]
    norm = run.scalars("grad", "model", "norm")["value"].item()
    assert norm == pytest.approx(full.steps()["grad_norm"][first - 1], rel=0.02)
    found, expected = (record.sentences(first)[0].states["encoder.l0.dh"] for record in (run, full))
    assert (found - expected).norm() < 0.05 * expected.norm()
    assert run.findings() == []
    assert "nan" not in project.command("show", run.path).log.replace(str(run.path), "")


def nan_loss_every(period):
    def change(trainer):
        layer = trainer.model.decoder.attn.linear_out
        nan_output(layer, lambda: trainer.optim.training_step % period == 0)

    return change


def test_a_nan_loss_is_no_overflow(project):
    keys = {"log_gradients": True, "gradlog_replay": True, "optim": "adam", "learning_rate": 0.01}
    project.train(prepare=on_trainer(real_fp16(8.0), nan_loss_every(3)), train_steps=10, **keys)
    run = project.run()
    (finding,) = run.findings()
    assert (finding.rule, finding.step, finding.name) == ("nonfinite", 3, "decoder.attn.linear_out")
    assert finding.message.startswith(
        "In a replay, the first to go bad was the forward output of decoder.attn"
    )
    assert run.steps().query("skipped")["step"].tolist() == [3, 6, 9]


@pytest.mark.parametrize(("policy", "code"), [("stop", 3), ("skip", 3), ("continue", 0)])
def test_a_collapsed_scale_acts_as_too_many_skips(project, policy, code):
    planted = on_trainer(loss_scaler(2.0**-10), nan_loss_every(2))
    project.train(gradlog_on_nonfinite=policy, prepare=planted, train_steps=12, expect=code)
    assert [(f.rule, f.step) for f in project.run().findings()] == [
        ("nonfinite", 2),
        ("scale_collapse", 8),
    ]
    assert all(
        map(torch.all, map(torch.isfinite, project.weights(step=7 if code else 12).values()))
    )
