"""Each rule fires on a planted fault in a real run, once; healthy runs give no finding."""

import pytest
import torch
from torch import nn

from tests.support.plant import gradient_hook, on_model, on_trainer
from tests.support.project import SWITCHES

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
@pytest.mark.parametrize("accum_count", [1, 2])
def test_batch_dropped(project, accum_count):
    def run_out_of_memory(trainer):
        calls = []

        def fail(*_):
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
