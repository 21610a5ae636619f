"""Attribution, heads, the encoder's flow and the model's own translations."""

import h5py
import numpy as np
import pytest
import sentencepiece
import torch
import yaml

import onmt_gradlog
from onmt_gradlog import GradlogError, open_run, score, trace
from onmt_gradlog.opennmt.installed import GENERATION
from tests.support import slow
from tests.support.plain_model import Plain
from tests.support.project import MODELS, TRANSFORMER, models
from tests.support.workspace import EVERY_STEP, PROBES, sentence_pairs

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


POSITIONS = {
    "absolute": {},
    "relative": {"max_relative_positions": 3},
    "rotary": {"max_relative_positions": -1},
}


@pytest.mark.parametrize("positions", POSITIONS)
def test_the_heads_rebuild_each_attention_layers_output(project, positions):
    project.stock(
        name="model",
        **TRANSFORMER | {"position_encoding": not POSITIONS[positions]},
        **POSITIONS[positions],
    )
    states = trace(project.path(), SOURCES, TARGETS, heads=True).sentences[1].states
    plain, calls = Plain(project), {}
    for layer in (0, 1):
        encoder, decoder = (
            plain.model.encoder.transformer[layer],
            plain.model.decoder.transformer_layers[layer],
        )
        modules = {
            "encoder.l%d.self": encoder.self_attn,
            "decoder.l%d.self": decoder.self_attn,
            "decoder.l%d.cross": decoder.context_attn,
        }
        for name, module in modules.items():
            module.register_forward_hook(
                lambda *call, name=name % layer: calls.update({name: call})
            )
    plain.forward(SOURCES[1], TARGETS[1])

    assert sum(".head" in name for name in states) == 2 * len(calls) == 12
    for name, (module, args, (output, _)) in calls.items():
        heads = torch.stack([states[f"{name}_attention.head{number}"] for number in (0, 1)])
        torch.testing.assert_close(heads.sum(dim=2), torch.ones(heads.shape[:2]))
        assert heads.triu(1).any() != (name.startswith("decoder") and name.endswith("self"))
        context = heads @ module.linear_values(args[1][0]).unflatten(1, (2, 8)).transpose(0, 1)
        if module.relative_positions_embeddings is not None:
            distances = (
                torch.arange(heads.shape[2]) - torch.arange(heads.shape[1])[:, None]
            ).clamp(-3, 3)
            context += torch.einsum(
                "hqk,qkd->hqd", heads, module.relative_positions_embeddings(distances + 3)
            )
        rebuilt = module.final_linear(context.transpose(0, 1).flatten(1))
        torch.testing.assert_close(rebuilt, output[0], atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(heads.mean(dim=0), states["attention"])


@pytest.mark.core
def test_heads_in_training_come_only_when_asked_for(project):
    project.train(name="without", **EVERY_STEP, **TRANSFORMER)
    project.train(**EVERY_STEP, **PROBES, **TRANSFORMER, gradlog_heads=True)
    assert not any("head" in name for name in project.run("without").sentences(2)[0].states)
    for sentence in (project.run().sentences(2, source)[1] for source in ("batch", "probe")):
        heads = torch.stack(
            [sentence.states[f"decoder.l1.cross_attention.head{n}"] for n in (0, 1)]
        )
        torch.testing.assert_close(heads.mean(dim=0), sentence.states["attention"])
        assert sentence.states["encoder.l0.self_attention.head1"].shape == (len(sentence.src),) * 2


@pytest.mark.parametrize("model", models("bilstm-bridge", "bigru-fused"))
def test_the_encoders_flow_equals_autograd(project, model):
    project.stock(name="model", **MODELS[model])
    plain, norms = Plain(project), {}
    unrolled = slow.Unrolled(plain.model)
    for source, target in zip(SOURCES, TARGETS, strict=True):
        unrolled.clear()
        (-plain.log_probs(source, target)[-2]).backward()
        for name, state in unrolled.states(0).items():
            side, layer, signal = name.split(".")
            direction = "reverse" if "reverse" in layer else "forward"
            if side == "encoder" and signal in ("dh", "dc"):
                for lag, row in enumerate(state if direction == "reverse" else state.flip(0)):
                    norms.setdefault((int(layer[1]), direction, signal, lag), []).append(row.norm())
    flow = trace(project.path(), SOURCES, TARGETS, flow=True).encoder_flow
    found = {tuple(row[:4]): tuple(row[4:]) for row in flow.itertuples(index=False)}
    assert found == {key: (pytest.approx(np.mean(v), rel=1e-3), len(v)) for key, v in norms.items()}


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


def test_lstmvis_export(project):
    project.stock(name="model", encoder_type="brnn")
    project.write("in.txt", "a b\tc d\n\nb a\n")
    project.command("trace", "-model", project.path(), "-src", "in.txt", "-output", "traced")
    project.command("export", "traced", "-format", "lstmvis", "-output", "vis")
    about, sentences = (
        yaml.safe_load(project.read("vis/lstm.yml")),
        open_run(project / "traced").sentences(3),
    )
    files, sequence = about["files"], about["word_sequence"]
    words = {
        int(n): word
        for word, n in map(
            str.split, project.read(f"vis/{files[sequence['dict_file']]}").splitlines()
        )
    }
    with h5py.File(project / "vis" / files[sequence["file"]]) as file:
        assert [words[number] for number in file[sequence["path"]]] == ["a", "b_c", "d", "b", "a"]
    with h5py.File(project / "vis" / files[about["states"]["file"]]) as file:
        assert {
            "type": "c_reverse",
            "layer": 1,
            "path": "encoder.l1_reverse.c",
            "transform": "none",
        } in about["states"]["types"]
        for own in about["states"]["types"]:
            np.testing.assert_array_equal(
                file[own["path"]], torch.cat([s.states[own["path"]] for s in sentences])
            )


def test_the_api_is_kind_to_a_notebook(project):
    project.train(**EVERY_STEP)
    run, traced = project.run(), trace(project.path(), SOURCES * 30, states=["*.final", "*.l0.h"])
    assert set(onmt_gradlog.__all__) <= set(dir(onmt_gradlog))
    assert repr(traced) == "<Trace of 120 sentences with 2 states each, 0 gradients and no flow>"
    assert repr(run).endswith("model_gradlog', steps 1 to 3>")
    assert "corpus_1, line" in repr(run.sentences(1)[0])
    assert all(
        len(repr(own)) < 200 for own in (run.sentences(1), run.tensors(1), traced.sentences[0])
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
