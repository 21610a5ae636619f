"""Gradient edits in real training, against their formulas in NumPy."""

import numpy as np
import pytest
import safetensors.numpy
import torch

from tests.support.plant import gradient_hook, on_trainer, one_nan

TENSORS = {"log_gradients": True, "gradlog_tensor_every": 1, "max_grad_norm": 0}
MATRIX = np.random.default_rng(0).normal(size=(16, 16)) / 4
MATCH = ["encoder.rnn.weight_hh*", "generator.weight"]
NAMES = ["encoder.rnn.weight_hh_l0", "encoder.rnn.weight_hh_l1", "generator.weight"]

OWN_EDITS = """
import torch

def remember(grads, context):
    context.state["calls"] = context.state.get("calls", 0) + 1
    context.state.setdefault("half", torch.zeros(2, dtype=torch.bfloat16)).add_(1)
    seen = {"history": {**context.history}, "state": context.state, "params": [*context.params]}
    torch.save(seen, f"seen-{context.step}.pt")
    for name in grads:
        grads[name] = grads[name] * 0.5

def fail(grads, context, at):
    if context.step == at:
        raise KeyError("oops")

def spoil(grads, context):
    for grad in grads.values():
        grad.div_(0 if context.step == 2 else 1)

def functional(grads, context):
    return {name: grad * 2 for name, grad in grads.items()}
"""
REMEMBER = [{"use": "own.py:remember", "match": MATCH, "history": 3}]


@pytest.fixture(autouse=True)
def own_edits(project):
    project.write("own.py", OWN_EDITS)


def clip(g, limit):
    return g * min(1, limit / np.linalg.norm(g))


def autoclip(gs, percentile):
    norms = [np.linalg.norm(g) for g in gs]
    return clip(gs[-1], np.percentile(norms, percentile))


def grokfast(gs, alpha, gain):
    h = gs[0]
    for g in gs:
        h = alpha * h + (1 - alpha) * g
    return gs[-1] + gain * h


FORMULAS = [
    ("scale", {"factor": -0.5}, lambda gs: -0.5 * gs[-1]),
    ("clip_value", {"limit": 0.01}, lambda gs: np.clip(gs[-1], -0.01, 0.01)),
    ("clip_norm", {"max_norm": "1e-1"}, lambda gs: clip(gs[-1], 0.1)),
    ("clip_norm", {"max_norm": 1000}, lambda gs: gs[-1]),
    ("project", {"matrix": "m.npy"}, lambda gs: gs[-1] @ MATRIX.T),
    ("project", {"matrix": "m.safetensors"}, lambda gs: gs[-1] @ MATRIX.T),
    ("autoclip", {}, lambda gs: autoclip(gs, 10)),
    ("autoclip", {"percentile": 60}, lambda gs: autoclip(gs, 60)),
    ("grokfast", {}, lambda gs: grokfast(gs, 0.98, 2)),
    ("grokfast", {"alpha": 0.5, "gain": 1}, lambda gs: grokfast(gs, 0.5, 1)),
]


@pytest.mark.parametrize(("use", "options", "formula"), FORMULAS)
def test_built_ins_equal_their_formulas_across_a_resume(project, use, options, formula):
    np.save(project / "m.npy", MATRIX)
    safetensors.numpy.save_file({"m": MATRIX}, project / "m.safetensors")
    edits = [{"use": use, "match": MATCH, "options": options}]
    project.train(**TENSORS, gradlog_edits=edits)
    project.train(**TENSORS, gradlog_edits=edits, train_from="model_step_3.pt", train_steps=5)
    grads = []
    for step in range(1, 6):
        tensors = project.run().tensors(step)
        raw, applied = (
            np.vstack([tensors[f"{kind}/{name}"].double().numpy() for name in NAMES])
            for kind in ("grad", "applied_grad")
        )
        grads.append(raw)
        np.testing.assert_allclose(applied, formula(grads), rtol=1e-4, atol=1e-6)
        assert torch.equal(tensors["applied_grad/generator.bias"], tensors["grad/generator.bias"])


@pytest.mark.core
def test_scale_zero_freezes_the_encoder(project):
    edits = [{"use": "scale", "match": "encoder.*", "options": {"factor": 0}}]
    project.train(**TENSORS, log_updates=True, gradlog_edits=edits)
    run, last = project.run(), project.weights()
    for name, weight in last.items():
        assert torch.equal(weight, run.tensors(1)[f"weight/{name}"]) == name.startswith("encoder")
    assert (run.scalars("grad", "encoder", "norm")["value"] > 0).all()
    assert run.scalars("applied_grad", "encoder", "norm")["value"].tolist() == [0, 0, 0]


def test_edits_run_in_order_and_before_clipping(project):
    edits = [
        {"use": "clip_value", "options": {"limit": 0.01}},
        {"use": "scale", "options": {"factor": 100}},
    ]
    project.train(**TENSORS | {"max_grad_norm": 1}, gradlog_edits=edits)
    tensors = project.run().tensors(1)
    raw, applied = (
        np.concatenate([t.numpy().ravel() for k, t in tensors.items() if k.startswith(kind)])
        for kind in ("grad/", "applied_grad/")
    )
    np.testing.assert_allclose(applied, clip(100 * np.clip(raw, -0.01, 0.01), 1), rtol=1e-4)


def test_a_sparse_gradient_keeps_its_rows(project):
    keys = {"optim": "sparseadam", "max_grad_norm": 0, "learning_rate": 0.01, "batch_size": 1}
    project.train(**keys, gradlog_edits=[{"use": "scale", "options": {"factor": 1}}])
    project.stock(**keys)
    project.assert_same_weights()


@pytest.mark.parametrize("form", ["file", "flag", "module"])
def test_ways_to_give_edits(project, form):
    entry = "[{use: 'own%s:remember', match: generator.bias}]" % ("" if form == "module" else ".py")
    project.write("edits.yaml", entry)
    project.train("-gradlog_edits", "edits.yaml" if form == "file" else entry)
    assert torch.load(project / "seen-3.pt")["params"] == ["generator.bias"]
    assert len(project.run().steps()) == 3  # No log_* switch was needed.


def test_history_is_the_earlier_grads_across_a_resume(project):
    keys = {**TENSORS, "gradlog_edits": REMEMBER, "save_checkpoint_steps": 2, "keep_checkpoint": 2}
    result = project.train(**keys, train_steps=6)
    assert result.lines("history of 3 takes")
    beside = sorted(path.name for path in project.folder.glob("model_step*"))
    assert beside == [f"model_step_{n}.pt{end}" for n in (4, 6) for end in ("", ".edits")]

    project.train(**keys, train_steps=8, train_from="model_step_4.pt")
    run = project.run()
    for step in range(1, 9):
        seen = torch.load(project / f"seen-{step}.pt")
        assert seen["state"]["calls"] == step
        torch.testing.assert_close(seen["state"]["half"], torch.full((2,), step).bfloat16())
        for name in NAMES:
            earlier = [run.tensors(s)[f"grad/{name}"] for s in range(max(1, step - 3), step)]
            assert len(seen["history"][name]) == len(earlier)
            assert all(map(torch.equal, seen["history"][name], earlier))
        tensors = run.tensors(step)
        assert torch.equal(tensors[f"applied_grad/{name}"], tensors[f"grad/{name}"] / 2)


@pytest.mark.core
def test_state_comes_and_goes_with_the_checkpoints(project):
    edits = [{"use": "own.py:remember"}]
    keys = {"gradlog_edits": edits, "save_checkpoint_steps": 1, "keep_checkpoint": 1}
    project.train(**keys)
    assert [path.name for path in project.folder.glob("*.edits")] == ["model_step_3.pt.edits"]
    project.train(**keys, train_from="model_step_3.pt", train_steps=4)
    assert torch.load(project / "seen-4.pt")["state"]["calls"] == 4


def test_edits_never_come_from_a_checkpoint(project):
    project.train(gradlog_edits=REMEMBER)
    project.train(**TENSORS, train_from="model_step_3.pt", train_steps=4)
    assert not (project / "seen-4.pt").exists()


def test_a_resume_without_usable_state_says_so(project):
    resume = {"train_from": "model_step_3.pt", "train_steps": 4}
    project.train(gradlog_edits=REMEMBER)
    assert project.train(**resume, gradlog_edits=[{"use": "grokfast"}]).lines("starts afresh")
    project.write("model_step_3.pt.edits", "rubbish")
    assert project.train(**resume, gradlog_edits=REMEMBER, expect=2).lines("edits is damaged")
    (project / "model_step_3.pt.edits").unlink()
    assert project.train(**resume, gradlog_edits=REMEMBER).lines("no state or history")


def test_edits_and_history_pass_over_a_nonfinite_step(project):
    planted = on_trainer(gradient_hook("generator.bias", [2], one_nan))
    project.train(**TENSORS, gradlog_edits=REMEMBER, gradlog_on_nonfinite="skip", prepare=planted)
    assert not (project / "seen-2.pt").exists()
    (only,) = torch.load(project / "seen-3.pt")["history"]["generator.weight"]
    assert torch.equal(only, project.run().tensors(1)["grad/generator.weight"])


def test_gradients_are_checked_again_after_the_edits(project):
    project.train(gradlog_edits=[{"use": "own.py:spoil", "match": "generator.bias"}], expect=3)
    (finding,) = project.run().findings()
    assert (finding.step, finding.name) == (2, "generator.bias")
    assert "edit 1 (own.py:spoil)" in finding.message


def test_an_edit_that_raises_stops_the_run(project):
    result = project.train(gradlog_edits=[{"use": "own.py:fail", "options": {"at": 2}}], expect=2)
    assert result.lines("edit 1 (own.py:fail) failed at step 2")[0].endswith("KeyError: 'oops'")
    assert project.run().steps()["step"].tolist() == [1]
    assert project.train(gradlog_edits=[{"use": "own.py:functional"}], expect=2).lines("in place")


def test_every_bad_edit_is_reported_before_the_first_step(project):
    np.save(project / "small.npy", np.eye(3))
    cases = [
        ({"use": "scael"}, "the nearest is scale"),
        ({"use": "scale"}, "missing a required argument: 'factor'"),
        ({"use": "scale", "options": {"factr": 1}}, "unexpected keyword argument 'factr'"),
        ({"use": "scale", "options": {"factor": "much"}}, "factor: must be a number"),
        ({"use": "scale", "factor": 2}, "go in options"),
        ({"use": "autoclip", "options": {"percentile": 101}}, "between 0 and 100"),
        ({"use": "clip_norm", "options": {"max_norm": -1}}, "must be more than 0"),
        ({"use": "autoclip", "match": "encodr.*"}, "'encodr.*' matches no parameter"),
        ({"use": "autoclip", "history": -1}, "history: must be a whole number"),
        ({"use": "project", "options": {"matrix": "small.npy"}}, "has shape (3, 3)"),
        ({"use": "project", "options": {"matrix": "own.py"}}, "cannot read own.py"),
        ({"use": "absent.py:f"}, "cannot import absent.py"),
        ({"use": "own.py:absent"}, "has no function absent"),
        ("scale", "must be a mapping"),
    ]
    result = project.train(gradlog_edits=[entry for entry, _ in cases], expect=2)
    for position, (_, message) in enumerate(cases, 1):
        assert message in result.lines(f"gradlog_edits, edit {position}: ")[0]
    assert not (project / "model_gradlog").exists()


def test_a_history_that_cannot_fit_is_refused(project):
    result = project.train(gradlog_edits=[{"use": "grokfast", "history": 10**10}], expect=2)
    assert result.lines("TB of host memory")
