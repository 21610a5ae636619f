"""Which source words mattered, against plain backward passes and against Captum."""

import pytest
import torch

from onmt_gradlog import trace
from onmt_gradlog.opennmt.installed import GENERATION
from tests.support.plain_model import Plain
from tests.support.project import MODELS, models
from tests.support.workspace import sentence_pairs

SOURCES, TARGETS = map(list, zip(*sentence_pairs(4, seed=5), strict=True))


def with_word_vectors(plain, source, target):
    """The log-probabilities as a function of the source's word vectors, and those vectors."""
    table, given = getattr(plain.model, "encoder", plain.model.decoder).embeddings.word_lut, []

    def log_probs(vectors):
        with table.register_forward_hook(lambda *_: GENERATION.batch_first(vectors)):
            return plain.log_probs(source, target)

    with table.register_forward_hook(lambda _, __, output: given.append(output.detach())):
        plain.log_probs(source, target)
    return log_probs, GENERATION.batch_first(given[0])


@pytest.mark.parametrize("model", models("bilstm-bridge", "transformer", "language-model"))
def test_saliency_equals_a_backward_pass_per_target_token(project, model):
    project.stock(name="model", **MODELS[model])
    plain, targets = Plain(project), SOURCES if model == "language-model" else TARGETS
    sentences = trace(project.path(), SOURCES, targets, attribute="saliency").sentences
    for source, target, sentence in zip(SOURCES, targets, sentences, strict=True):
        jacobian = torch.autograd.functional.jacobian(*with_word_vectors(plain, source, target))
        torch.testing.assert_close(
            sentence.states["attribution"], jacobian[:, 0].norm(dim=2), atol=1e-5, rtol=1e-3
        )


@pytest.mark.parametrize("model", ["lstm", "transformer"])
def test_integrated_equals_captums(project, model):
    captum = pytest.importorskip("captum.attr")
    project.stock(name="model", **MODELS[model])
    sentence = trace(project.path(), SOURCES, TARGETS, attribute="integrated").sentences[1]
    (alone,) = trace(project.path(), SOURCES[1:2], TARGETS[1:2], attribute="integrated").sentences
    torch.testing.assert_close(sentence.states["attribution"], alone.states["attribution"])
    log_probs, vectors = with_word_vectors(Plain(project), SOURCES[1], TARGETS[1])
    method = captum.IntegratedGradients(lambda scaled: log_probs(scaled)[None])
    change = log_probs(vectors) - log_probs(0 * vectors)
    for position in (0, len(change) - 1):
        expected = (
            method.attribute(vectors, target=position, internal_batch_size=1)[0].sum(dim=1).float()
        )
        torch.testing.assert_close(
            sentence.states["attribution"][position], expected, atol=1e-5, rtol=1e-3
        )
        error = sentence.states["attribution_error"][position].item()
        assert error == pytest.approx((expected.sum() - change[position]).item(), abs=1e-5)


@pytest.mark.parametrize("model", ["copy", "cnn"])
def test_integrated_gradients_add_up_in_other_models(project, model):
    project.stock(name="model", **MODELS[model])
    sentence, empty = trace(
        project.path(), ["a b c", ""], ["A", "B"], attribute="integrated"
    ).sentences
    assert (
        sentence.states["attribution_error"].abs().max()
        < 1e-3 * sentence.states["attribution"].abs().max() + 1e-5
    )
    assert empty.states["attribution"].shape == (0, 0)
