"""`trace -decode`, and text that is split into pieces."""

import pytest
import sentencepiece
import torch

from onmt_gradlog import GradlogError, score, trace
from tests.support.project import MODELS, models
from tests.support.workspace import sentence_pairs

SOURCES, TARGETS = map(list, zip(*sentence_pairs(4, seed=5), strict=True))


def train_with_pieces(project, **keys):
    sentencepiece.SentencePieceTrainer.train(
        input=f"{project / 'train.src'},{project / 'train.tgt'}",
        model_prefix=project / "sp",
        vocab_size=50,
        minloglevel=2,
    )
    pieces = [line.split("\t")[0] for line in project.read("sp.vocab").splitlines()[3:]]
    for side in ("src", "tgt"):
        project.write(f"vocab.{side}", "".join(f"{piece}\t1\n" for piece in pieces))
        keys[f"{side}_subword_model"] = str(project / "sp.model")
    project.stock(name="model", transforms=["sentencepiece"], **keys)
    return sentencepiece.SentencePieceProcessor(str(project / "sp.model"))


@pytest.mark.parametrize("steps", [3, 40])
@pytest.mark.parametrize("model", [*models("bilstm-bridge", "transformer"), "subwords"])
def test_decode_gives_the_tokens_of_translate(project, model, steps):
    keys, lines = (
        {"optim": "adam", "learning_rate": 0.02, "train_steps": steps},
        [*SOURCES, "a unseen b"],
    )
    if model == "subwords":
        splitter = train_with_pieces(project, **keys)
        project.write(
            "in.txt",
            "".join(" ".join(splitter.encode(line, out_type=str)) + "\n" for line in lines),
        )
    else:
        project.stock(name="model", **keys, **MODELS[model])
        project.write("in.txt", "\n".join(lines) + "\n")
    project.command(
        "translate", "-model", project.path(step=steps), "-src", "in.txt", "-output", "out.txt"
    )
    sentences = trace(project.path(step=steps), lines, decode=True).sentences
    assert [" ".join(s.tgt) for s in sentences] == [
        f"{line} </s>".strip() for line in project.read("out.txt").splitlines()
    ]
    assert all(len(s.states["attention"]) == len(s.log_probs) == len(s.tgt) for s in sentences)


def test_text_that_is_already_in_pieces(project):
    pieces = train_with_pieces(project).encode("a größer b", out_type=str)
    path, line = project.path(), " ".join(pieces)
    (raw,), (given,) = (
        trace(path, ["a größer b"]).sentences,
        trace(path, [pieces], tokenized=True).sentences,
    )
    assert raw.src == given.src == pieces
    torch.testing.assert_close(given.states, raw.states)
    assert score(path, [line], [line], tokenized=True).equals(
        score(path, ["a größer b"], ["a größer b"])
    )
    with pytest.raises(GradlogError, match="tokenized=True"):
        score(path, [line], [line])
    project.write("in.txt", line)
    flags = ["-model", path, "-src", "in.txt", "-tgt", "in.txt", "-output"]
    assert project.command("trace", *flags, "out", expect=2).lines("give -tokenized")
    (project / "sp.model").unlink()
    for command in ("trace", "score"):
        assert project.command(command, *flags, command, expect=2).lines("with -tokenized")
        project.command(command, *flags, command, "-tokenized")
