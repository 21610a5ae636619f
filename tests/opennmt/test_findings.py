"""The rules that need OpenNMT-py's trainer, its attention or the names of its options."""

import pytest
import torch
from torch import nn

from tests.support.plant import gradient_hook, on_model, on_trainer
from tests.support.project import TRANSFORMER, VERSION
from tests.support.workspace import SWITCHES

WATCHED = {**SWITCHES, "gradlog_state_every": 2, "optim": "adam", "learning_rate": 0.01}


def findings(project, rule, **keys):
    result = project.train(**WATCHED | keys)
    found = [(f.step, f.name) for f in project.run().findings() if f.rule == rule]
    logged = (result.lines(f"gradlog {kind}: {rule} at step") for kind in ("finding", "note"))
    assert sum(map(len, logged)) == len(found)
    return found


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
        "learning_rate": 0.003,
    }
    found = findings(
        project, "attention_collapse", prepare=on_model(favour_the_first_token), **keys
    )
    assert found == [(3, "attention")]
    (collapse,) = [one for one in project.run().findings() if one.rule == "attention_collapse"]
    assert collapse.severity == "note"  # The rate is the usual one.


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
        "gradlog_ignore": "bad_schedule",
    }
    ((step, name),) = findings(project, "diverging", prepare=on_trainer(drift), **keys)
    steps = project.run().steps()
    medians = steps["loss"].rolling(10).median()
    assert (name, step) == ("loss", 1 + (medians > 2 * medians.min()).idxmax())
    assert f"best of {medians.min():.3g} at step {medians.idxmin() + 1} " in message(
        project, "diverging"
    )
    assert f"now {steps['learning_rate'][step - 1]:.3g}" in message(project, "diverging")
    assert "Set learning_rate: 0.001." in message(project, "diverging")  # A tenth.
    assert [finding.rule for finding in project.run().findings()] == ["diverging"]


def test_huge_starting_weights_are_found_at_step_1_and_the_advice_fits(project):
    keys = {"param_init": 8, "train_steps": 50, "log_hidden_states": False, "hidden_size": 64}
    assert findings(project, "exploding", **keys) == [(1, "model")]
    for rule in ("exploding", "always_clipped"):
        assert "param_init: 0.1" in message(project, rule)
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
    project.train(**keys, log_gradients=True)
    (note,) = [finding for finding in project.run().findings() if finding.rule == "no_gradient"]
    assert note.severity == "note"
    assert "OpenNMT-py itself builds that layer" in note.message


def test_out_of_memory_in_the_backward_pass_applies_a_part(project):
    def fail(grad):
        raise RuntimeError("CUDA out of memory")

    planted = on_trainer(gradient_hook("decoder.attn.linear_in.weight", [2], fail))
    assert findings(project, "batch_dropped", prepare=planted) == [(2, "backward")]
    assert "applied a partial gradient" in message(project, "batch_dropped")
    updates = project.run().scalars("grad", stat="norm", level="layer").query("step == 2")["name"]
    assert "generator" in set(updates)
    assert "encoder.l0" not in set(updates)


@pytest.mark.core
def test_a_finding_and_the_title_know_the_models_options(project):
    project.train(log_gradients=True, **TRANSFORMER | {"position_encoding": False})
    (finding,) = project.run().findings()
    assert finding.rule == "order_ignored" and "position_encoding" in finding.message
    assert "Transformer on " in project.command("show", "model_gradlog").lines("Model:")[0]
