"""Each rule fires on a planted fault in a real run, once; healthy runs give no finding."""

import pytest
import torch
from torch import nn

from tests.support.plant import gradient_hook, on_model, on_trainer
from tests.support.project import VERSION
from tests.support.workspace import SWITCHES

WATCHED = {**SWITCHES, "gradlog_state_every": 2, "optim": "adam", "learning_rate": 0.01}


def findings(project, rule, **keys):
    result = project.train(**WATCHED | keys)
    found = [(f.step, f.name) for f in project.run().findings() if f.rule == rule]
    assert len(result.lines(f"gradlog finding: {rule} at step")) == len(found)
    return found


def test_spike_of_the_norm(project):
    planted = on_trainer(gradient_hook("encoder.rnn.weight_ih_l0", (13, 15), lambda g: g * 1e4))
    found = findings(project, "spike", train_steps=20, gradlog_every=100, prepare=planted)
    assert found == [(13, "encoder.rnn.weight_ih_l0")]


def test_spike_of_the_loss(project):
    def knock(trainer):
        def raise_a_bias(*_):
            if trainer.optim.training_step == 9:
                trainer.model.generator.bias.data[0] += 50

        trainer.optim._optimizer.register_step_post_hook(raise_a_bias)

    assert findings(project, "spike", train_steps=14, prepare=on_trainer(knock)) == [(10, "loss")]


def test_norm_overflow(project):
    planted = on_trainer(gradient_hook("generator.weight", (2, 3), lambda g: g * 1e25))
    assert findings(project, "norm_overflow", optim="sgd", prepare=planted) == [(2, "model")]
    run = project.run()
    assert run.scalars("update", "model", "norm")["value"].tolist()[1:] == [0, 0]
    assert run.scalars("applied_grad", "model", "norm")["value"].tolist()[1:] == [0, 0]
    assert 1e24 < run.steps()["grad_norm"][1] < 1e27


def test_always_clipped(project):
    keys = {"max_grad_norm": 0.01, "train_steps": 55, "log_hidden_states": False}
    assert findings(project, "always_clipped", **keys) == [(50, "model")]


def test_vanishing(project):
    def starve_the_source(model):
        embeddings = model.encoder.embeddings
        embeddings.register_forward_hook(lambda _, __, out: out.detach() + 1e-9 * out)

    found = findings(project, "vanishing", train_steps=25, prepare=on_model(starve_the_source))
    assert found == [(21, "encoder.embeddings.make_embedding.emb_luts.0.weight")]


def test_update_too_large(project):
    found = findings(project, "update_too_large", optim="sgd", learning_rate=1000)
    ratios = project.run().scalars("update", "*weight*", "ratio").query("step == 1")
    assert found == [(1, ratios["name"][ratios["value"].idxmax()])]


def test_update_too_small(project):
    keys = {"optim": "sgd", "learning_rate": 1e-10, "train_steps": 6}
    assert findings(project, "update_too_small", **keys) == [(3, "model")]


@pytest.mark.parametrize(("train_steps", "step"), [(4, 4), (12, 10)])
def test_no_gradient(project, train_steps, step):
    unused = on_model(lambda model: model.decoder.add_module("spare", nn.Linear(2, 2)))
    found = findings(project, "no_gradient", train_steps=train_steps, prepare=unused)
    assert found == [(step, "decoder.spare.weight")]


def test_not_optimized(project):
    def plant(trainer):
        trainer.model.encoder.extras = {"heads": [nn.Linear(2, 2)]}
        trainer.model.decoder.late = nn.Linear(2, 3)

    keys = {"prepare": on_trainer(plant), "freeze_word_vecs_enc": True}
    found = findings(project, "not_optimized", **keys)
    assert found == [(1, "encoder.extras"), (1, "decoder.late.weight")]
    weights = project.weights()
    frozen = weights.pop("encoder.embeddings.make_embedding.emb_luts.0.weight").numel()
    trainable = sum(weight.numel() for weight in weights.values())
    counts = f"{trainable:,} trainable in {len(weights)} tensors, {frozen} frozen in 1"
    assert project.command("show", "model_gradlog").lines(counts)


def test_saturated_gates_and_no_repeat_after_a_resume(project):
    planted = on_model(lambda model: model.encoder.rnn.bias_ih_l1.data[16:32].fill_(9))
    expected = [(4, "encoder.l1.gate_f")]
    assert findings(project, "saturated_gates", train_steps=6, prepare=planted) == expected
    project.train(**WATCHED, train_steps=14, train_from="model_step_6.pt")
    assert [(f.step, f.name) for f in project.run().findings()] == expected


def test_attention_collapse(project):
    def favour_the_first_token(model):
        attention, plain = model.decoder.attn, model.decoder.attn.score

        def score(*args):
            scores = plain(*args)
            return scores + 20 * (torch.arange(scores.shape[-1]) == 0)

        attention.score = score

    keys = {
        "train_steps": 8,
        "gradlog_state_every": 1,
        "accum_count": 3,
        "gradlog_sentences": "all",
    }
    found = findings(
        project, "attention_collapse", prepare=on_model(favour_the_first_token), **keys
    )
    assert found == [(3, "attention")]


@pytest.mark.core
@pytest.mark.skipif(VERSION < (2, 3), reason="this release itself crashes")
@pytest.mark.parametrize("accum_count", [1, 2])
def test_batch_dropped(project, accum_count):
    def run_out_of_memory(trainer):
        calls = []

        def fail(decoder, *_):
            if not decoder.training:  # Our checks of the wiring.
                return
            calls.append(1)
            if len(calls) == accum_count + 1:
                raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")

        trainer.model.decoder.register_forward_hook(fail)

    keys = {"accum_count": accum_count, "prepare": on_trainer(run_out_of_memory)}
    assert findings(project, "batch_dropped", **keys, gradlog_sentences="all") == [(2, "batch")]
    project.stock(**keys, optim="adam", learning_rate=0.01)
    project.assert_same_weights()
    run = project.run()
    assert run.steps()["skipped"].tolist() == [False, accum_count == 1, False]
    if accum_count == 2:
        assert sum(len(s.tgt) for s in run.sentences(2)) == run.steps()["tokens"][1] > 0


def message(project, rule):
    return next(finding.message for finding in project.run().findings() if finding.rule == rule)


def test_a_slow_climb_is_diverging(project):
    def drift(trainer):
        def raise_a_bias(*_):
            trainer.model.generator.bias.data[0] += 0.25 * (trainer.optim.training_step > 15)

        trainer.optim._optimizer.register_step_post_hook(raise_a_bias)

    keys = {
        "train_steps": 70,
        "log_hidden_states": False,
        "decay_method": "noam",
        "warmup_steps": 1000,
    }
    ((step, name),) = findings(project, "diverging", prepare=on_trainer(drift), **keys)
    steps = project.run().steps()
    medians = steps["loss"].rolling(10).median()
    assert (name, step) == ("loss", 1 + (medians > 2 * medians.min()).idxmax())
    assert f"best of {medians.min():.3g} at step {medians.idxmin() + 1} " in message(
        project, "diverging"
    )
    assert f"now {steps['learning_rate'][step - 1]:.3g}" in message(project, "diverging")
    assert "raise warmup_steps" in message(project, "diverging")
    assert [finding.rule for finding in project.run().findings()] == ["diverging"]


@pytest.mark.parametrize(("earlier", "expected"), [(1, [7]), (100, [])])
def test_the_rules_continue_from_the_recorded_steps(project, earlier, expected):
    def scaled(steps, factor):
        return on_trainer(gradient_hook("generator.weight", steps, lambda grad: grad * factor))

    project.train(**WATCHED, train_steps=6, prepare=scaled(range(7), earlier))
    resume = {"train_from": "model_step_6.pt", "train_steps": 14}
    found = findings(project, "spike", prepare=scaled([7, 14], 100), **resume)
    assert [step for step, _ in found] == expected


def test_huge_starting_weights_are_found_at_step_1_and_the_advice_fits(project):
    keys = {"param_init": 8, "train_steps": 50, "log_hidden_states": False, "hidden_size": 64}
    assert findings(project, "exploding", **keys) == [(1, "model")]
    for rule in ("exploding", "always_clipped"):
        assert "lower param_init from 8" in message(project, rule).lower()
    assert "Raise max_grad_norm" not in message(project, "always_clipped")


GRAPH = {
    "encoder_type": "ggnn",
    "state_dim": 16,
    "n_node": 10,
    "n_edge_types": 2,
    "n_steps": 2,
    "layers": 2,
}


@pytest.mark.parametrize("keys", [{"copy_attn": True}, {"coverage_attn": True}, GRAPH], ids=str)
def test_a_layer_that_opennmt_never_uses_is_not_the_users_to_find(project, keys):
    if keys is GRAPH:
        project.write("vocab.src", "".join(f"{w}\t1\n" for w in [*"a,", "<EOT>", *"0123456789"]))
        project.write_corpus("train", [("a a <EOT> 0 <EOT> 0 1 , 1 0", "A B")] * 64)
        keys = keys | {
            "batch_size": 10,
            "src_word_vec_size": 8,
            "src_ggnn_size": 32,
            "word_vec_size": None,
            "tgt_word_vec_size": 16,
            "bridge": True,
        }
    assert len(findings(project, "no_gradient", **keys, log_hidden_states=False)) == 1
    assert "OpenNMT-py itself builds that layer" in message(project, "no_gradient")


def test_out_of_memory_in_the_backward_pass_applies_a_part(project):
    def fail(grad):
        raise RuntimeError("CUDA out of memory")

    planted = on_trainer(gradient_hook("decoder.attn.linear_in.weight", [2], fail))
    assert findings(project, "batch_dropped", prepare=planted) == [(2, "backward")]
    assert "applied a partial gradient" in message(project, "batch_dropped")
    updates = project.run().scalars("grad", stat="norm", level="layer").query("step == 2")["name"]
    assert "generator" in set(updates)
    assert "encoder.l0" not in set(updates)
