"""The Python API in a notebook: short representations, and messages in its own words."""

import pytest

import onmt_gradlog
from onmt_gradlog import GradlogError, trace
from tests.support.workspace import EVERY_STEP, sentence_pairs

SOURCES, TARGETS = map(list, zip(*sentence_pairs(4, seed=5), strict=True))


def test_the_api_is_kind_to_a_notebook(project):
    project.train(**EVERY_STEP)
    run, traced = project.run(), trace(project.path(), SOURCES * 30, states=["*.final", "*.l0.h"])
    assert set(onmt_gradlog.__all__) <= set(dir(onmt_gradlog))
    assert repr(traced) == "<Trace of 120 sentences with 2 states each, 0 gradients and no flow>"
    assert repr(run).endswith("model_gradlog', steps 1 to 3>")
    assert "corpus_1, line" in repr(run.sentences(1)[0])
    assert all(
        len(repr(shown)) < 200 for shown in (run.sentences(1), run.tensors(1), traced.sentences[0])
    )
    assert set(run.scalars("grad", ["encoder", "*.bias"])["name"]) == {"encoder", "generator.bias"}
    for wrong, cure in (
        ({"states": "attention"}, "needs target sentences: give tgt_lines or decode=True"),
        ({"states": "attribution", "decode": True}, 'needs attribute="integrated"'),
        ({"attribute": "lime", "decode": True}, "saliency or integrated"),
        ({"attribute": "saliency"}, "needs target sentences"),
        ({"heads": True}, "no multi-head attention"),
        ({"tgt_lines": TARGETS, "decode": True}, "not both"),
        ({"tgt_lines": "A B"}, "lists of lines"),
        ({"tgt_lines": [1, 2]}, "a string or a list of tokens"),
        ({"states": 3}, "a glob or a list"),
        ({"device": 1.5}, "cannot be used"),
    ):
        with pytest.raises(GradlogError, match=cure):
            trace(project.path(), SOURCES, **wrong)
    with pytest.raises(GradlogError, match="see steps 1, 2, 3"):
        run.sentences(9)
