"""Eole's lines, shares, blame and influence, against plain passes of its own model."""

import json
import math

import pytest
import torch

from onmt_gradlog import score
from tests.support import slow
from tests.support.line_losses import assert_lines, capture
from tests.support.plant import on_trainer, spike_at_step_2

MODELS = ["lstm", "transformer"]


@pytest.mark.parametrize("model", MODELS)
def test_lines_equal_an_independent_capture(project, model):
    keys = project.MODELS[model] | {"accum_count": 2, "label_smoothing": 0.1}
    project.train(log_gradients=True, **keys)
    project.stock(prepare=on_trainer(capture(project / "captured.json")), **keys)
    project.assert_same_weights()
    words = json.loads((project.path() / "vocab.json").read_text())["tgt"]
    assert_lines(project, project / "captured.json", words)


def gradients_at(step):
    """In stock's real pass, with its dropout: each row's gradient, by its line."""

    def change(trainer):
        found, plain = {}, trainer.train_loss.forward

        def forward(batch, output, *args, **kwargs):
            if trainer.optim.training_step == step:
                for row, number in enumerate(batch["cid_line_number"]):
                    logits, gold = trainer.model.generator(output[row]), batch["tgt"][row, 1:]
                    loss = torch.nn.functional.cross_entropy(
                        logits, gold, ignore_index=1, reduction="sum"
                    )
                    found[number + 1] = slow.flat_gradient(loss, trainer.model)
                torch.save(found, "gradients.pt")
            return plain(batch, output, *args, **kwargs)

        trainer.train_loss.forward = forward

    return on_trainer(change)


@pytest.mark.parametrize("model", MODELS)
def test_shares_equal_one_backward_pass_per_sentence(project, model):
    keys = project.MODELS[model] | {"accum_count": 2}
    project.train(log_gradients=True, prepare=spike_at_step_2, **keys)
    project.stock(prepare=gradients_at(2), **keys)
    (finding,) = project.run().findings()
    expected = slow.shares(torch.load(project / "gradients.pt"))
    assert {line: share for _, line, share in finding.lines} == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("model", MODELS)
def test_influence_is_the_product_of_two_lines_gradients(project, model):
    pairs = project.pairs[:5]
    project.write_corpus("train", pairs)
    keys = {"dropout": 0.0, "attention_dropout": 0.0, "bucket_size": 5, "save_checkpoint_steps": 1}
    keys |= {"batch_size": 1, "accum_count": 5}  # Padding would reach the RNN's states.
    project.stock(name="model", prepare=gradients_at(3), **project.MODELS[model], **keys)
    gradients = torch.load(project / "gradients.pt")
    explained = [[text] for text in pairs[0]]
    found = score(project.path(step=2), *zip(*pairs, strict=True), explain=explained)
    expected = [(gradients[line] @ gradients[1]).item() for line in range(1, 6)]
    assert found["influence"].tolist() == pytest.approx(expected, abs=1e-4 * expected[0])


@pytest.mark.parametrize("model", MODELS)
def test_a_line_with_an_infinite_word_vector_is_the_only_one_blamed(project, model):
    project.pairs[20] = ("a rare b", "A B")
    project.write_corpus("train", project.pairs)
    project.write("vocab.src", project.read("vocab.src") + "rare\t1\n")

    def spoil(trainer):
        last_word = 3 + len(project.read("vocab.src").splitlines())
        trainer.model.src_emb.embeddings.weight.data[last_word] = math.inf

    keys = project.MODELS[model] | {"train_steps": 20}
    project.train(log_gradients=True, prepare=on_trainer(spoil), expect=3, **keys)
    (finding,) = project.run().findings()
    assert [line[:2] for line in finding.lines] == [("corpus_1", 21)]
