"""The rules on single steps. Each fires once, on a fault that is planted in a plain loop."""

import pytest
from torch import nn

from tests.support.plant import gradient_hook
from tests.support.workspace import SWITCHES

WATCHED = {**SWITCHES, "gradlog_state_every": 2, "optim": "adam", "learning_rate": 0.01}


def findings(loop, rule, **keys):
    result = loop.train(**WATCHED | keys)
    found = [(f.step, f.name) for f in loop.run().findings() if f.rule == rule]
    assert len(result.lines(f": {rule} at step")) == len(found)
    return found


def test_spike_of_the_norm(loop):
    planted = gradient_hook("encoder.rnn.weight_ih_l0", (13, 15), lambda g: g * 1e4)
    found = findings(loop, "spike", train_steps=20, gradlog_every=100, change=planted)
    assert found == [(13, "encoder.rnn.weight_ih_l0")]


def test_spike_of_the_loss(loop):
    def knock(trainer):
        knocked = []

        def raise_a_bias(*_):
            if trainer.optim.training_step == 10 and not knocked:
                knocked.append(True)
                trainer.model.generator.bias.data[0] += 50

        trainer.model.register_forward_pre_hook(raise_a_bias)

    assert findings(loop, "spike", train_steps=14, change=knock) == [(10, "loss")]


def test_norm_overflow(loop):
    planted = gradient_hook("generator.weight", (2, 3), lambda g: g * 1e25)
    assert findings(loop, "norm_overflow", optim="sgd", change=planted) == [(2, "model")]
    run = loop.run()
    assert run.scalars("update", "model", "norm")["value"].tolist()[1:] == [0, 0]
    assert run.scalars("applied_grad", "model", "norm")["value"].tolist()[1:] == [0, 0]
    assert 1e23 < run.steps()["grad_norm"][1] < 1e27


def test_always_clipped(loop):
    keys = {"max_grad_norm": 0.001, "train_steps": 55, "log_hidden_states": False}
    assert findings(loop, "always_clipped", **keys) == [(50, "model")]


def test_vanishing(loop):
    def starve_the_source(trainer):
        embeddings = trainer.model.encoder.embeddings
        embeddings.register_forward_hook(lambda _, __, out: out.detach() + 1e-9 * out)

    found = findings(loop, "vanishing", train_steps=25, change=starve_the_source)
    assert found == [(20, "encoder.embeddings.weight")]


def test_update_too_large(loop):
    found = findings(loop, "update_too_large", optim="sgd", learning_rate=1000)
    ratios = loop.run().scalars("update", "*weight*", "ratio").query("step == 1")
    assert found == [(1, ratios["name"][ratios["value"].idxmax()])]


def test_update_too_small(loop):
    keys = {"optim": "sgd", "learning_rate": 1e-10, "train_steps": 6}
    assert findings(loop, "update_too_small", **keys) == [(3, "model")]


@pytest.mark.parametrize(("train_steps", "step"), [(4, 4), (12, 10)])
def test_no_gradient(loop, train_steps, step):
    def unused(trainer):
        trainer.model.decoder.spare = nn.Linear(2, 2)

    found = findings(loop, "no_gradient", train_steps=train_steps, change=unused)
    assert found == [(step, "decoder.spare.weight")]


def test_saturated_gates_and_no_repeat_after_a_resume(loop):
    def planted(trainer):
        trainer.model.encoder.rnn.bias_ih_l1.data[16:32] = 9

    expected = [(4, "encoder.rnn.l1.gate_f")]
    assert findings(loop, "saturated_gates", train_steps=6, change=planted) == expected
    loop.train(**WATCHED, train_steps=14, start_step=7, change=planted)
    assert [(f.step, f.name) for f in loop.run().findings() if f.is_problem] == expected


@pytest.mark.parametrize(("rate", "severity"), [(0.003, "note"), (0.03, "problem")])
def test_gates_that_saturate_later_convict_only_a_rate_that_is_high(loop, rate, severity):
    def planted(trainer):
        def saturate(*_):
            if trainer.optim.training_step > 1:
                trainer.model.encoder.rnn.bias_ih_l1.data[16:32] = 9

        trainer.model.register_forward_pre_hook(saturate)

    loop.train(**WATCHED | {"optim": "adam", "learning_rate": rate}, train_steps=8, change=planted)
    (found,) = [one for one in loop.run().findings() if one.rule == "saturated_gates"]
    assert found.severity == severity
    assert ("learning rate" in loop.run().verdict()) == (severity == "problem")


@pytest.mark.parametrize(("factors", "blames_rate"), [((1, 1e3, 1e6), True), ((1, 1, 1e6), False)])
def test_a_nan_after_steady_growth_is_put_down_to_the_rate(loop, factors, blames_rate):
    by_step = enumerate([*factors, float("nan")], 3)
    hooks = [gradient_hook("generator.weight", [s], lambda g, f=f: g * f) for s, f in by_step]
    loop.train(**WATCHED, train_steps=6, change=lambda t: [hook(t) for hook in hooks], expect=3)
    (found,) = [one for one in loop.run().findings() if one.rule == "nonfinite"]
    assert ("learning rate is too high" in found.summary) == blames_rate
    assert (found.cure.kind == "set") == blames_rate


@pytest.mark.parametrize(("earlier", "expected"), [(1, [7]), (100, [])])
def test_the_rules_continue_from_the_recorded_steps(loop, earlier, expected):
    def scaled(steps, factor):
        return gradient_hook("generator.weight", steps, lambda grad: grad * factor)

    loop.train(**WATCHED, train_steps=6, change=scaled(range(7), earlier))
    resume = {"start_step": 7, "train_steps": 14}
    found = findings(loop, "spike", change=scaled([7, 14], 100), **resume)
    assert [step for step, _ in found] == expected
