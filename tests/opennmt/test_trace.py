"""`trace` and the probes, against the model as OpenNMT runs it."""

import json
import random
from fractions import Fraction

import h5py
import numpy as np
import pyonmttok
import pytest
import sentencepiece
import torch

import onmt_gradlog
from onmt_gradlog import open_run, trace
from onmt_gradlog.opennmt import allow_classes
from onmt_gradlog.opennmt.installed import GENERATION
from tests.support import slow
from tests.support.plain_model import Plain
from tests.support.plant import on_trainer
from tests.support.project import MODELS, VERSION, Project, models
from tests.support.workspace import PROBES, sentence_pairs

SOURCES, TARGETS = map(list, zip(*sentence_pairs(9, seed=5), strict=True))
SOURCES[2], TARGETS[2] = "a unseen b", "unseen A unbekannt"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A project with a bidirectional LSTM's checkpoint, shared by the tests that only read it."""
    project = Project(tmp_path_factory.mktemp("trained"))
    project.stock(name="model", encoder_type="brnn")
    project.write("in.src", "\n".join(SOURCES) + "\n")
    project.write("in.tgt", "\n".join(TARGETS) + "\n")
    return project


def run_trace(project, output, *flags, src="in.src", model="model_step_3.pt", expect=0):
    return project.command(
        "trace", "-model", model, "-src", src, "-output", output, *flags, expect=expect
    )


@pytest.mark.parametrize("model", models())
def test_alone_or_shuffled_and_against_a_plain_backward(project, model):
    project.stock(name="model", **MODELS[model])
    path = project / "model_step_3.pt"
    targets = SOURCES if model == "language-model" else TARGETS
    start = []
    if model == "language-model":
        start = ["<s>" if VERSION >= (3,) else "<unk>"]
    order = random.Random(0).sample(range(9), 9)
    traced = trace(path, [SOURCES[i] for i in order], [targets[i] for i in order])
    for line, (index, sentence) in enumerate(zip(order, traced.sentences, strict=True), 1):
        assert sentence.line == line
        assert sentence.src == start + SOURCES[index].split()
        assert sentence.tgt == [*targets[index].split(), "</s>"]
        if line % 2:
            (alone,) = trace(path, [SOURCES[index]], [targets[index]]).sentences
            torch.testing.assert_close(sentence.states, alone.states, atol=1e-5, rtol=1e-4)

    plain = Plain(project)
    for source, target in zip(SOURCES, targets, strict=True):
        batch, outputs = plain.forward(source, target)
        plain.criterion(batch, *outputs)[0].backward()
    expected = {n: p.grad for n, p in plain.model.named_parameters() if p.grad is not None}
    torch.testing.assert_close(traced.gradients, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.core
def test_the_loss_is_the_gold_score_of_translate(trained):
    """An outside check of loading, batching and the loss, all of which `Plain` shares with us."""
    run_trace(trained, "scored", "-tgt", "probe.tgt", src="probe.src")
    arguments = "-model model_step_3.pt -src probe.src -tgt probe.tgt -output out.txt -max_length 5"
    result = trained.command("translate", *arguments.split(), "-verbose", "-batch_size", 1)
    scores = [float(line.split()[-1]) for line in result.lines("GOLD SCORE: ") if "PPL" not in line]
    row = open_run(trained / "scored").steps().iloc[0]
    assert len(scores) == len(trained.read("out.txt").splitlines()) == 3
    assert row["loss"] * row["tokens"] == pytest.approx(-sum(scores), abs=1e-3)


@pytest.mark.parametrize("model", models("bilstm-bridge", "cnn", "transformer"))
def test_probes_equal_a_trace_of_the_same_weights(project, model):
    keys = {"log_hidden_states": True, "gradlog_state_every": 3, "save_checkpoint_steps": 2}

    def keep_the_weights_of_step_3(trainer):
        """A CNN's eval weights are averages, which step 3's own forward pass has moved."""
        trainer.optim._optimizer.register_step_pre_hook(
            lambda *_: torch.save(trainer.model.state_dict(), "before.pt")
        )

    project.train(**keys, **PROBES, **MODELS[model])
    project.stock(prepare=on_trainer(keep_the_weights_of_step_3), **MODELS[model])
    saved, before = project.checkpoint(step=2), torch.load(project / "before.pt")
    saved["model"] = {name: before[name] for name in saved["model"]}
    torch.save(saved, project.path(step=2))
    traced, run = trace(project.path(step=2), *project.lines("probe"), flow=True), project.run()
    tolerance = 1e-5
    for probe, sentence in zip(run.sentences(3, "probe"), traced.sentences, strict=True):
        assert (probe.src, probe.tgt, probe.line) == (sentence.src, sentence.tgt, sentence.line)
        assert probe.states.keys() == sentence.states.keys()
        for name, state in sentence.states.items():
            assert (probe.states[name] - state).norm() <= tolerance * state.norm()
    np.testing.assert_allclose(run.flow(3)["norm"], traced.flow["norm"], rtol=tolerance)


@pytest.mark.core
def test_the_command_writes_what_the_function_returns(trained):
    trained.write("many.src", "\n".join(SOURCES * 16))
    trained.write("many.tgt", "\n".join(TARGETS * 16))
    result = run_trace(trained, "many", "-tgt", "many.tgt", "--flow", src="many.src")
    assert "144/144" in result.log
    run = open_run(trained / "many")
    traced = trace(trained / "model_step_3.pt", SOURCES * 16, TARGETS * 16, flow=True)
    assert run.steps()["step"].tolist() == run.state_steps == run.tensor_steps == [3]
    assert [s.line for s in run.sentences(3)] == list(range(1, 145))
    torch.testing.assert_close(run.sentences(3)[-70].states, traced.sentences[-70].states)
    torch.testing.assert_close(
        dict(run.tensors(3)), {f"grad/{n}": g for n, g in traced.gradients.items()}
    )
    np.testing.assert_allclose(run.flow(3)["norm"], traced.flow["norm"], rtol=1e-6)
    pooled = torch.cat([s.states["decoder.l0.c"] for s in traced.sentences])
    stats = slow.by_name(run.scalars("state"))["decoder.l0.c"]
    slow.assert_statistics({**stats, "norm": stats["rms"] * pooled.numel() ** 0.5}, pooled)
    assert trained.command("show", "many").lines("model_step_3.pt, step 3")


@pytest.mark.core
def test_without_targets_and_with_empty_lines(trained):
    path = trained / "model_step_3.pt"
    full = trace(path, SOURCES[:2], TARGETS[:2])
    traced = trace(path, ["", SOURCES[0], "  ", SOURCES[1]])
    assert traced.gradients == {}
    for sentence, whole in zip(traced.sentences[1::2], full.sentences, strict=True):
        forward = {n: s for n, s in whole.states.items() if n[0] == "e" and ".d" not in n}
        torch.testing.assert_close(sentence.states, forward)
        assert (sentence.tgt, sentence.states["encoder.final"].shape) == ([], (1, 16))
    empty = traced.sentences[2]
    assert (empty.src, empty.line, empty.states.keys()) == ([], 3, forward.keys())
    assert empty.states["encoder.l0.h"].shape == (0, 8)

    gaps = trace(path, [SOURCES[0], "", "a", SOURCES[1]], [TARGETS[0], "A", "", TARGETS[1]])
    torch.testing.assert_close(gaps.gradients, full.gradients)
    assert [len(s.states["attention"]) for s in gaps.sentences[1:3]] == [0, 0]


@pytest.mark.core
def test_tokens_are_split_as_stock_splits_them(trained):
    (sentence,) = trace(trained / "model_step_3.pt", ["a  b\tc"], states="*.output").sentences
    assert sentence.src == (["a", "", "b\tc"] if VERSION >= (3, 5) else ["a", "b", "c"])
    assert list(sentence.states) == ["encoder.output"]


@pytest.mark.core
@pytest.mark.skipif(VERSION < (2,), reason="OpenNMT-py 1.x has no transforms")
@pytest.mark.parametrize("transform", ["sentencepiece", "bpe", "onmt_tokenize"])
def test_the_checkpoints_tokenisation_is_applied(project, transform):
    line, keys = "größer größer", {}
    if transform == "sentencepiece":
        sentencepiece.SentencePieceTrainer.train(
            input=project / "train.tgt", model_prefix=project / "sp", vocab_size=26, minloglevel=2
        )
        model = project / "sp.model"
        pieces = sentencepiece.SentencePieceProcessor(str(model)).encode(line, out_type=str)
        keys = {"src_subword_nbest": -1, "src_subword_alpha": 0.1}  # For training only.
    else:
        model = project / "codes"
        project.write("codes", "#version: 0.2\ng r\ne r</w>\n")
        pieces = ["gr@@", "ö@@", "ß@@", "er"] * 2
        if transform == "onmt_tokenize":
            keys = {"src_subword_type": "bpe", "tgt_subword_type": "bpe"}
            settings = {"mode": "aggressive", "joiner_annotate": True}
            pieces = pyonmttok.Tokenizer(bpe_model_path=str(model), **settings).tokenize(line)[0]
            for side in ("src", "tgt"):
                keys |= {f"{side}_onmttok_kwargs": str(settings)}
    corpus = {"path_src": "train.src", "path_tgt": "train.tgt"}
    corpus["transforms"] = [transform, "filtertoolong"]
    files = {"src_subword_model": str(model), "tgt_subword_model": str(model)}
    project.stock(name="model", data={"corpus": corpus}, **files, **keys)
    (sentence,) = trace(project / "model_step_3.pt", [line], [line]).sentences
    assert sentence.src == sentence.tgt[:-1] == pieces
    assert len(sentence.states["encoder.l0.h"]) == len(pieces) > 2

    model.unlink()
    assert run_trace(project, "out", src="probe.src", expect=2).lines("tokenisation")


def test_word_features(project):
    lines = project.read("train.src").splitlines()
    project.write("train.src", "".join(" ".join(f"{w}￨X" for w in s.split()) + "\n" for s in lines))
    project.write("vocab.src_feat0", "X\t5\nY\t5\n")
    data = {"corpus_1": {"path_src": "train.src", "path_tgt": "train.tgt"}}
    project.stock(
        name="model", data=data, n_src_feats=1, transforms=["inferfeats"], feat_merge="sum"
    )
    first, second, empty = trace(project / "model_step_3.pt", ["a￨X b￨X", "a￨X b￨Y", ""]).sentences
    assert (first.src, second.src, empty.src) == (["a", "b"], ["a", "b"], [])
    same = torch.isclose(first.states["encoder.l0.h"], second.states["encoder.l0.h"]).all(dim=1)
    assert same.tolist() == [True, False]
    with pytest.raises(onmt_gradlog.GradlogError, match="src_lines, line 2"):
        trace(project / "model_step_3.pt", ["a￨X", "a b"])


def test_a_safetensors_checkpoint(project):
    project.stock(name="model", save_format="safetensors")
    project.stock()
    found, expected = (
        trace(project / f"{n}_step_3.pt", SOURCES, TARGETS) for n in ("model", "stock")
    )
    torch.testing.assert_close(found.gradients, expected.gradients)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.rstrip("\n"),
        lambda text: text.replace("\n", "  \n"),
    ],
    ids=["bom", "crlf", "cr", "no-final-newline", "trailing-spaces"],
)
def test_text_as_people_save_it(trained, tmp_path, spoil):
    for side in ("src", "tgt"):
        (tmp_path / side).write_bytes(spoil(trained.read(f"in.{side}")).encode())
    run_trace(trained, tmp_path / "out", "-tgt", tmp_path / "tgt", src=tmp_path / "src")
    clean = trace(trained / "model_step_3.pt", SOURCES, TARGETS).sentences
    for found, expected in zip(open_run(tmp_path / "out").sentences(3), clean, strict=True):
        assert (found.src, found.tgt) == (expected.src, expected.tgt)
        torch.testing.assert_close(found.states, expected.states, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("a\nb ä\n".encode("latin-1"), [], "line 2: byte 0xe4 is not UTF-8"),
        ("a\n".encode("utf-16"), [], "line 1: byte 0xff is not UTF-8"),
        ("a\n".encode("utf-16-le"), [], "line 1: a NUL character"),
        pytest.param(b"a\n" * 9000 + b"\xe4", [], "line 9001: byte 0xe4", id="late-byte"),
        pytest.param(b"a " * 5_000_000, [], "line 1: past the limit of 100,000", id="long-line"),
        pytest.param(
            b"a " + b"b" * 1001, [], "a token is past the limit of 1,000", id="long-token"
        ),
        (b"a\nb\n", ["-tgt", "in.tgt"], "has 2 lines and in.tgt has 9"),
        (b"a\n" + b"b " * 1025, [], "line 2: 1,025 tokens, past the limit of 1,024"),
        (b"", [], "is empty"),
        (b"a\n", ["-tgt", "absent"], "cannot read absent"),
        (b"a\n", ["-flow"], "needs target sentences"),
        (b"a\n", ["-states", "encoder.l0.hh"], "the nearest name is encoder.l0.h"),
        (b"a\n", ["-device", "cuda:99"], "the device cuda:99 cannot be used"),
        (b"a\n", ["-model", "in.src"], "in.src is not a checkpoint"),
        (b"a\n", ["-model", "absent.pt"], "cannot read the checkpoint absent.pt"),
        (b"a\n", ["-output", "."], "is not empty and is not a run folder"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(trained, tmp_path, content, flags, message):
    (tmp_path / "src").write_bytes(content)
    assert run_trace(trained, tmp_path / "out", *flags, src=tmp_path / "src", expect=2).lines(
        message
    )
    assert not (tmp_path / "out").exists()


class Stranger:
    def __reduce__(self):
        return open, ("opened-by-the-pickle", "w")


@pytest.mark.core
@pytest.mark.parametrize("is_zip", [True, False])
def test_a_checkpoint_cannot_run_code_on_any_torch(project, is_zip):
    project.stock()
    content = project.checkpoint("stock") | {"extra": Stranger()}
    torch.save(content, project / "bad.pt", _use_new_zipfile_serialization=is_zip)
    for result in (
        run_trace(project, "out", src="probe.src", model="bad.pt", expect=2),
        project.train(train_from="bad.pt", expect=2),
        project.command("translate", "-model", "bad.pt", "-src", "probe.src", expect=2),
    ):
        assert result.lines("io.open") and result.lines("so it was not opened")
    assert not (project / "opened-by-the-pickle").exists()


@pytest.mark.core
def test_a_fork_can_allow_its_own_class(project):
    project.stock()
    torch.save(project.checkpoint("stock") | {"extra": Fraction(1, 3)}, project / "fork.pt")
    words = ["trace", "-model", "fork.pt", "-src", "probe.src", "-output", "out"]
    assert project.command(*words, expect=2).lines("fractions.Fraction")
    project.command(*words, prepare=lambda: allow_classes([Fraction]))


def test_exports(trained):
    lines = [SOURCES[0], "", SOURCES[2], SOURCES[0], SOURCES[0]]
    trained.write("export.src", "\n".join(lines))
    run_trace(trained, "exported", src="export.src")
    sentences = open_run(trained / "exported").sentences(3)

    trained.command("export", "exported", "-format", "npz", "-output", "states.npz")
    archive = np.load(trained / "states.npz")
    assert archive["2/src"].tolist() == ["a", "unseen", "b"]
    for index, sentence in enumerate(sentences):
        for name, state in sentence.states.items():
            np.testing.assert_array_equal(archive[f"{index}/{name}"], state)

    neurox = ["export", "exported", "-format", "neurox", "-output", "states.h5"]
    trained.command(*neurox, "-signal", "c")
    assert trained.command(*neurox, "-side", "decoder", expect=2).lines("no decoder signal h")
    assert trained.command(*neurox, "-step", 9, expect=2).lines("choose from 3")
    with h5py.File(trained / "states.h5") as file:  # The failures left it as it was.
        repeats = [f"{SOURCES[0]} (Occurrence {n})" for n in (2, 3)]
        index = json.loads(file["sentence_to_index"][0])
        assert index == {text: str(i) for i, text in enumerate([*lines[:3], *repeats])}
        assert file["2"].shape == (2, 3, 16)
        np.testing.assert_array_equal(
            file["2"][1, :, 8:], sentences[2].states["encoder.l1_reverse.c"]
        )


@pytest.mark.core
def test_embeddings_and_unknown_words(project):
    project.stock(name="model")
    (sentence,) = trace(project.path(), ["a unseen b"], [["unbekannt", "A"]]).sentences
    assert (sentence.src[1], sentence.src_unknown, sentence.tgt_unknown) == ("unseen", [1], [0])
    plain = Plain(project)
    for side, tokens in (("src", ["a", "<unk>", "b"]), ("tgt", ["<s>", "<unk>", "A"])):
        part = {"src": "encoder", "tgt": "decoder"}[side]
        table = plain.weights[f"{part}.embeddings.make_embedding.emb_luts.0.weight"]
        ids = list(map(GENERATION.tokens_by_id(plain.vocabs, side).index, tokens))
        assert torch.equal(sentence.states[f"{part}.embedding"], table[ids])
