"""`run.lines()`, against the scores of a stock run's real pass."""

import pytest

from onmt_gradlog import GradlogError, open_run
from onmt_gradlog.opennmt import release
from onmt_gradlog.opennmt.installed import GENERATION
from tests.support.line_losses import assert_lines, capture
from tests.support.plant import on_trainer, real_bf16
from tests.support.project import MODELS, VERSION
from tests.support.workspace import ROOT

SETTINGS = {
    "dropout": {},
    "accumulation-smoothing": {**MODELS["transformer"], "accum_count": 2, "label_smoothing": 0.1},
    "autocast": {},
    "copy": MODELS["copy"],
    "truncation": {"truncated_decoder": 4},
}


@pytest.mark.core
@pytest.mark.parametrize("setting", SETTINGS)
def test_lines_equal_an_independent_capture_and_the_weights_stay_stocks(project, setting):
    if setting == "truncation" and release.truncation_crashes():
        pytest.skip("this release itself crashes")
    keys, path = SETTINGS[setting] | {"train_steps": 4}, project / "captured.json"
    changes = [real_bf16] if setting == "autocast" else []
    project.train(log_gradients=True, prepare=on_trainer(*changes), **keys)
    project.stock(prepare=on_trainer(capture(path, VERSION < (3,)), *changes), **keys)
    last_step = int(project.run().steps()["step"].max())
    saved_at = int(next(project.folder.glob("stock_step_*")).stem.rpartition("_")[2])
    assert last_step >= 4
    project.assert_same_weights(step=saved_at)
    vocabs = GENERATION.checkpoint_vocabularies(project.checkpoint(step=saved_at))
    words = GENERATION.tokens_by_id(vocabs, "tgt")
    assert_lines(project, path, words, tolerance=0.02 if changes else 1e-5)


def test_steps_can_be_chosen_and_older_folders_have_no_lines(project):
    project.train(log_gradients=True)
    assert project.run().lines([1, 3])["step"].unique().tolist() == [1, 3]
    assert project.run().lines(9).empty
    with pytest.raises(GradlogError, match="steps must be"):
        project.run().lines("first")
    for old in ("format-1", "format-2"):
        lines = open_run(ROOT / "tests/fixtures" / old).lines()
        assert lines.empty and list(lines) == list(project.run().lines())
