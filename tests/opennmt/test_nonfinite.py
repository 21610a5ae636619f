"""The first non-finite step: what is said of it, and what each policy does."""

import pytest
import torch

from tests.support import events
from tests.support.plant import gradient_hook, loss_scaler, needs_cpu_scaler, on_trainer, one_nan
from tests.support.project import MODELS, VERSION, models

VICTIM = "encoder.rnn.weight_hh_l1"
ADAM = {"optim": "adam", "learning_rate": 0.01}


def nan_at(*steps):
    return on_trainer(gradient_hook(VICTIM, steps, one_nan))


def findings_but_of_the_bridge(project):
    """Before OpenNMT-py 3.0, the bridge really mixes the rows of a batch."""
    findings = project.run().findings()
    return [f for f in findings if VERSION >= (3,) or f.rule != "rows_mixed"]


@pytest.mark.core
def test_stop_blames_one_parameter_and_keeps_every_checkpoint(project):
    keys = {**ADAM, "train_steps": 9, "save_checkpoint_steps": 3, "keep_checkpoint": 1}
    result = project.train(
        log_gradients=True, gradlog_every=100, prepare=nan_at(5), expect=3, **keys
    )
    assert result.lines("The last finite weights are in model_step_4.pt")
    assert sorted(p.name for p in project.folder.glob("model*.pt")) == [
        "model_step_3.pt",
        "model_step_4.pt",
    ]
    project.stock(**keys | {"train_steps": 4})
    project.assert_same_weights(step=4)

    run = project.run()
    (finding,), steps = run.findings(), run.steps()
    assert (finding.rule, finding.step, finding.name) == ("nonfinite", 5, VICTIM)
    assert finding.message.startswith(f"NaN or infinite gradient values in {VICTIM} (1).\n")
    assert f"{steps['grad_norm'][3]:.3g} (step 4)" in finding.message
    batch = [
        line.strip().split(" => ") for line in finding.message.split("The batch:\n")[1].split("\n")
    ]
    assert len(batch) == 5
    assert all((source, target.removesuffix(" </s>")) in project.pairs for source, target in batch)
    assert steps["skipped"].tolist() == [False] * 4 + [True]
    assert project.command("show", run.path).lines(f"nonfinite at step 5: {VICTIM}")
    (text,) = events.read(run.path / "tensorboard").Tensors("findings/nonfinite/text_summary")
    assert b"&lt;/s&gt;" in text.tensor_proto.string_val[0]

    project.train(log_gradients=True, train_from="model_step_4.pt", **keys)
    assert run.steps()["skipped"].tolist() == [False] * 9
    assert run.findings() == []


class BadBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * float("inf")


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("model", models("bilstm-bridge", "transformer"))
def test_the_replay_finds_the_module_and_the_micro_batch(project, model, direction):
    name = "decoder.attn.linear_out" if model != "transformer" else "encoder.layer_norm"

    def plant(trainer):
        module, inputs, marked = trainer.model.get_submodule(name), [], []
        plain = module.forward
        trainer.model.register_forward_pre_hook(
            lambda model, args: inputs.append(args[0]) if model.training else None
        )

        def forward(x):
            # Only for the very values, dropout included, of the second batch of step 2.
            if len(inputs) == 5 and not marked:
                marked.append(x.detach().clone())
                print("LENGTH", inputs[-1].shape[1 if VERSION >= (3,) else 0])
            if marked and x.shape == marked[0].shape and torch.allclose(x, marked[0]):
                return (
                    plain(x) * float("nan")
                    if direction == "forward"
                    else BadBackward.apply(plain(x))
                )
            return plain(x)

        module.forward = forward

    keys = {"accum_count": 3, "gradlog_on_nonfinite": "stop", **MODELS[model]}
    result = project.train(prepare=on_trainer(plant), expect=3, **keys)
    (finding,) = findings_but_of_the_bridge(project)
    assert finding.step == 2
    assert f"the first to go bad was the {direction} output of {name} (" in finding.message
    sources = [
        line.split(": ")[1].split(" => ")[0].split()
        for line in finding.message.split("\n")
        if "=>" in line
    ]
    assert len(sources) <= 5
    assert result.lines("LENGTH") == [f"LENGTH {max(map(len, sources))}"]


@pytest.mark.parametrize("model", models("bilstm-bridge", "cnn"))
def test_skip_equals_stock_without_those_updates(project, model):
    def drop_updates(trainer):
        inner, plain = trainer.optim._optimizer, trainer.optim._optimizer.step
        inner.step = lambda: None if trainer.optim.training_step in (2, 3, 5) else plain()

    keys = {**ADAM, "train_steps": 6, "start_decay_steps": 2, "decay_steps": 1, **MODELS[model]}
    planted = on_trainer(
        gradient_hook("decoder.embeddings.make_embedding.emb_luts.0.weight", (2, 3, 5), one_nan)
    )
    project.train(gradlog_on_nonfinite="skip", gradlog_max_skips=3, prepare=planted, **keys)
    project.stock(prepare=on_trainer(drop_updates), **keys)
    project.assert_same_weights(step=6)
    ours, theirs = (project.checkpoint(name, 6)["optim"] for name in ("model", "stock"))
    torch.testing.assert_close(
        ours["optimizer"]["state"], theirs["optimizer"]["state"], atol=0, rtol=0
    )
    assert project.run().steps().query("skipped")["step"].tolist() == [2, 3, 5]
    assert [finding.step for finding in findings_but_of_the_bridge(project)] == [2]


def test_too_many_skips_in_a_row_stop(project):
    keys = {"gradlog_on_nonfinite": "skip", "gradlog_max_skips": 3, "train_steps": 9}
    project.train(prepare=nan_at(2, 3, 4, 5), expect=3, **keys)
    last = project.run().findings()[-1]
    assert last.step == 4
    assert "3 steps in a row" in last.message
    assert all(weight.isfinite().all() for weight in project.weights(step=3).values())


def test_continue_does_as_stock_does(project):
    project.train(log_gradients=True, gradlog_on_nonfinite="continue", prepare=nan_at(2))
    project.stock(prepare=nan_at(2))
    torch.testing.assert_close(
        project.weights(), project.weights("stock"), equal_nan=True, atol=0, rtol=0
    )
    run = project.run()
    assert project.weights()[VICTIM].isnan().all()
    assert [finding.step for finding in run.findings()] == [2]
    assert run.scalars("grad", VICTIM, "nonfinite")["value"].tolist() == [0, 1, 64 * 16]


def test_nonfinite_weights_never_replace_a_good_checkpoint(project):
    def overflow_the_update(trainer):
        def spoil(*_):
            if trainer.optim.training_step == 2:
                trainer.model.generator.bias.data[4] = float("inf")

        trainer.optim._optimizer.register_step_post_hook(spoil)

    keys = {"save_checkpoint_steps": 1, "keep_checkpoint": 1, "log_gradients": True}
    result = project.train(prepare=on_trainer(overflow_the_update), expect=3, **keys)
    assert result.lines("The weights were already non-finite")
    assert all(weight.isfinite().all() for weight in project.weights(step=1).values())


@needs_cpu_scaler
def test_a_scalers_overflows_are_skips_and_no_fault_until_the_limit(project):
    too_high = on_trainer(loss_scaler(2.0**127))
    keys = {"train_steps": 12, "param_init": 1.5, "learning_rate": 0.01}
    keys["gradlog_ignore"] = "bad_initialization"
    project.train(log_gradients=True, prepare=too_high, **keys)
    project.stock(prepare=too_high, **keys)
    project.assert_same_weights(step=12)
    steps = project.run().steps()
    assert steps["skipped"].tolist()[:2] == [True, True]
    assert not steps["skipped"].all()
    assert steps["loss_scale"][1] == pytest.approx(2.0**126)
    assert [f for f in project.run().findings() if f.rule == "nonfinite"] == []

    project.train(log_gradients=True, gradlog_max_skips=2, prepare=too_high, expect=3, **keys)
    (finding,) = project.run().findings()
    assert (finding.step, "No loss scale has helped" in finding.message) == (2, True)
