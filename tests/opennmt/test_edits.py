"""Gradient edits with OpenNMT-py's configs, checkpoints and resumes."""

import pytest
import torch

from tests.support.edits import FORMULAS, MATCH, NAMES, OWN_EDITS, REMEMBER, TENSORS, assert_formula


@pytest.fixture(autouse=True)
def own_edits(project):
    project.write("own.py", OWN_EDITS)


@pytest.mark.parametrize(("use", "options", "formula"), FORMULAS[-4:])
def test_the_built_ins_with_a_state_keep_it_across_a_resume(project, use, options, formula):
    edits = [{"use": use, "match": MATCH, "options": options}]
    project.train(**TENSORS, gradlog_edits=edits)
    project.train(**TENSORS, gradlog_edits=edits, train_from="model_step_3.pt", train_steps=5)
    assert_formula(project.run(), formula)


@pytest.mark.core
def test_scale_zero_freezes_the_encoder(project):
    edits = [{"use": "scale", "match": "encoder.*", "options": {"factor": 0}}]
    project.train(**TENSORS, log_updates=True, gradlog_edits=edits)
    run, last = project.run(), project.weights()
    for name, weight in last.items():
        assert torch.equal(weight, run.tensors(1)[f"weight/{name}"]) == name.startswith("encoder")
    assert (run.scalars("grad", "encoder", "norm")["value"] > 0).all()
    assert run.scalars("applied_grad", "encoder", "norm")["value"].tolist() == [0, 0, 0]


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
