"""Gradient edits in a plain loop, against their formulas."""

import numpy as np
import pytest
import safetensors.numpy
import torch

from tests.support.edits import (
    FORMULAS,
    MATCH,
    MATRIX,
    OWN_EDITS,
    REMEMBER,
    TENSORS,
    assert_formula,
    clip,
)
from tests.support.plant import gradient_hook, one_nan


@pytest.fixture(autouse=True)
def own_edits(loop):
    loop.write("own.py", OWN_EDITS)


def test_edits_run_in_order_and_before_clipping(loop):
    edits = [
        {"use": "clip_value", "options": {"limit": 0.01}},
        {"use": "scale", "options": {"factor": 100}},
    ]
    loop.train(**TENSORS | {"max_grad_norm": 1}, gradlog_edits=edits)
    tensors = loop.run().tensors(1)
    raw, applied = (
        np.concatenate([t.numpy().ravel() for k, t in tensors.items() if k.startswith(kind)])
        for kind in ("grad/", "applied_grad/")
    )
    np.testing.assert_allclose(applied, clip(100 * np.clip(raw, -0.01, 0.01), 1), rtol=1e-4)


def test_edits_and_history_pass_over_a_nonfinite_step(loop):
    planted = gradient_hook("generator.bias", [2], one_nan)
    loop.train(**TENSORS, gradlog_edits=REMEMBER, gradlog_on_nonfinite="skip", change=planted)
    assert not (loop / "seen-2.pt").exists()
    (only,) = torch.load(loop / "seen-3.pt")["history"]["generator.weight"]
    assert torch.equal(only, loop.run().tensors(1)["grad/generator.weight"])


def test_gradients_are_checked_again_after_the_edits(loop):
    loop.train(gradlog_edits=[{"use": "own.py:spoil", "match": "generator.bias"}], expect=3)
    (finding,) = loop.run().findings()
    assert (finding.step, finding.name) == (2, "generator.bias")
    assert "edit 1 (own.py:spoil)" in finding.message


def test_an_edit_that_raises_stops_the_run(loop):
    result = loop.train(gradlog_edits=[{"use": "own.py:fail", "options": {"at": 2}}], expect=2)
    assert result.lines("edit 1 (own.py:fail) failed at step 2")[-1].endswith("KeyError: 'oops'")
    assert loop.run().steps()["step"].tolist() == [1]
    assert loop.train(gradlog_edits=[{"use": "own.py:functional"}], expect=2).lines("in place")


def test_every_bad_edit_is_reported_before_the_first_step(loop):
    np.save(loop / "small.npy", np.eye(3))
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
    result = loop.train(gradlog_edits=[entry for entry, _ in cases], expect=2)
    for position, (_, message) in enumerate(cases, 1):
        assert message in result.lines(f"gradlog_edits, edit {position}: ")[0]
    assert not (loop / "model_gradlog").exists()


def test_a_history_that_cannot_fit_is_refused(loop):
    result = loop.train(gradlog_edits=[{"use": "grokfast", "history": 10**10}], expect=2)
    assert result.lines("TB of host memory")


@pytest.mark.parametrize(("use", "options", "formula"), FORMULAS)
def test_built_ins_equal_their_formulas(loop, use, options, formula):
    np.save(loop / "m.npy", MATRIX)
    safetensors.numpy.save_file({"m": MATRIX}, loop / "m.safetensors")
    edits = [{"use": use, "match": MATCH, "options": options}]
    loop.train(**TENSORS, gradlog_edits=edits, train_steps=5)
    assert_formula(loop.run(), formula)
