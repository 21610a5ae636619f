"""What holds for every framework, on the real one."""

import re

import pytest
import torch

from onmt_gradlog import GradlogError, open_run, score, trace
from tests.support import slow
from tests.support.plant import (
    TWO_RANKS,
    forked_workers,
    gradient_hook,
    on_rank,
    on_trainer,
    one_nan,
    spy,
    two_ranks,
)
from tests.support.workspace import EVERY_STEP, PROBES, SWITCHES, sentence_pairs

MODELS = ["lstm", "gru-fused", "transformer", "language-model"]
ADAM = {"optim": "adam", "learning_rate": 0.01}


def lines_for(model, count=7):
    sources, targets = map(list, zip(*sentence_pairs(count, seed=5), strict=True))
    return (sources, None) if model == "language-model" else (sources, targets)


@pytest.mark.parametrize("model", MODELS)
def test_watching_changes_nothing_and_the_kinds_equal_an_independent_capture(project, model):
    keys = {
        **project.MODELS[model],
        **ADAM,
        "accum_count": 2,
        "max_grad_norm": 0.5,
        "valid_steps": 2,
    }
    probes = {"gradlog_probe_src": "probe.src"} if model == "language-model" else PROBES
    result = project.train(**EVERY_STEP, **probes, gradlog_cosines=True, gradlog_heads=True, **keys)
    project.stock(prepare=on_trainer(spy("spy.pt")), **keys)
    project.assert_same_weights()
    assert not result.lines("lost one sample")
    run = project.run()
    assert (run.steps()["clip_factor"] < 1).all()
    assert run.state_steps == [1, 2, 3]
    assert len(run.sentences(3, "probe")) == 3
    for step, seen in torch.load(project / "spy.pt").items():
        assert run.steps()["learning_rate"][step - 1] == pytest.approx(seen.pop("lr").item())
        torch.testing.assert_close(dict(run.tensors(step)), seen, atol=0, rtol=0)


@pytest.mark.parametrize("model", ["lstm", "gru-fused"])
def test_rnn_states_equal_an_unrolling_without_padding(project, model):
    def save_unrolled(trainer):
        unrolled, plain = slow.Unrolled(trainer.model), trainer.optim.step
        trainer.optim.step = lambda: (
            torch.save(list(map(unrolled.states, range(5))), "slow.pt"),
            plain(),
        )

    keys = {**project.MODELS[model], "train_steps": 1}
    project.train(log_hidden_states=True, gradlog_sentences="all", **keys)
    project.stock(prepare=on_trainer(save_unrolled), **keys)
    for sentence, states in zip(
        project.run().sentences(1), torch.load(project / "slow.pt"), strict=True
    ):
        assert (" ".join(sentence.src), " ".join(sentence.tgt[:-1])) in project.pairs
        rows = {"e": len(sentence.src), "d": len(sentence.tgt)}
        expected = {name: state[: rows[name[0]]] for name, state in states.items()}
        found = {name: state for name, state in sentence.states.items() if ".l" in name}
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)
        torch.testing.assert_close(sentence.states["attention"].sum(dim=1), torch.ones(rows["d"]))


@pytest.mark.parametrize(
    ("model", "layers"),
    [
        ("lstm", ["decoder.attention"]),
        ("transformer", ["encoder.layer_norm", "decoder.layer_norm"]),
    ],
)
def test_layers_partition_the_parameters_and_groups_are_the_same_everywhere(project, model, layers):
    project.train(**EVERY_STEP, **project.MODELS[model], train_steps=1)
    run, patterns = (
        project.run(),
        {"generator": "^generator", "decoder.attention": r"^decoder\.attn\."},
    )
    for side, table in (("encoder", "src_emb"), ("decoder", "tgt_emb")):
        patterns |= {
            f"{side}.embeddings": rf"^({side}\.embeddings|{table})",
            f"{side}.layer_norm": rf"^{side}\.layer_norm",
        }
        patterns |= {
            f"{side}.l{n}": rf"^{side}\.(rnn|transformer).*(_l{n}|\.{n}\.)" for n in (0, 1)
        }
    names = [
        f"{side}.{part}" for side in ("encoder", "decoder") for part in ("embeddings", "l0", "l1")
    ]
    recorded, expected = dict(run.tensors(1)), {}
    for kind in ("grad", "update", "weight"):
        tensors = {
            key.removeprefix(f"{kind}/"): t
            for key, t in recorded.items()
            if key.startswith(f"{kind}/")
        }
        members = {
            layer: [n for n in tensors if re.search(patterns[layer], n)]
            for layer in [*names, *layers, "generator"]
        }
        assert sorted(name for part in members.values() for name in part) == sorted(tensors)
        expected[kind] = {
            k: torch.cat([tensors[n].flatten() for n in v]).norm().item()
            for k, v in members.items()
        }
        found = run.scalars(kind, stat="norm", level="layer").set_index("name")["value"].to_dict()
        assert found == pytest.approx(expected[kind], rel=1e-5)
    ratios = run.scalars("update", stat="ratio", level="layer").set_index("name")["value"].to_dict()
    assert ratios == pytest.approx(
        {k: expected["update"][k] / v for k, v in expected["weight"].items()}, rel=1e-5
    )
    encoder = torch.tensor(
        [norm for name, norm in expected["grad"].items() if name.startswith("encoder")]
    )
    assert run.scalars("grad", "encoder", "norm")["value"].item() == pytest.approx(
        encoder.norm().item(), rel=1e-5
    )
    assert "layer" not in set(run.scalars()["level"])


def test_a_resume_continues_the_folder_and_validation_is_stocks(project):
    keys = {
        **ADAM,
        "valid_steps": 2,
        "save_checkpoint_steps": 2,
        "gradlog_edits": [{"use": "autoclip"}],
    }
    first = project.train(**SWITCHES, **keys, train_steps=6)
    resume = {"train_from": str(project.path(step=4)), "train_steps": 8, "learning_rate": 0.5}
    second = project.train(**SWITCHES, **keys | resume)
    assert second.lines("will hide the recorded steps 5 to 6")
    assert not second.lines("no state or history")
    run = project.run()
    assert run.steps()["step"].tolist() == list(range(1, 9))
    for metric in ("accuracy", "perplexity"):
        logged = [
            float(x.split()[-1])
            for record in (first, second)
            for x in record.lines(f"Validation {metric}:")
        ]
        found = run.validation().query("metric == @metric")
        assert found["step"].tolist() == [2, 4, 6, 8]
        assert found["value"].tolist() == pytest.approx(logged[:2] + logged[3:], rel=1e-5)
    info = run.info
    assert info["config"]["learning_rate"] == run.steps()["learning_rate"][7] == 0.01
    assert info["options"]["gradlog_edits"] == [{"use": "autoclip"}]
    assert info["framework"] in info["versions"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_stop_keeps_the_last_finite_weights_as_an_ordinary_checkpoint(project, ranks):
    nan = gradient_hook("generator.bias", [3], one_nan)
    keys = TWO_RANKS if ranks > 1 else {}
    ours, theirs = (
        (two_ranks(on_rank(1, nan)), two_ranks()) if ranks > 1 else (on_trainer(nan), None)
    )
    result = project.train(log_gradients=True, train_steps=5, prepare=ours, expect=3, **keys)
    assert (
        len(
            result.lines(
                f"The last finite weights are in {project.path(step=2).relative_to(project.folder)}"
            )
        )
        == 1
    )
    project.stock(train_steps=2, prepare=theirs, **keys)
    project.assert_same_weights(step=2)
    files = [
        path for path in (project.path(step=2), *project.path(step=2).glob("*")) if path.is_file()
    ]
    assert not any(b"gradlog" in path.read_bytes() for path in files)


def test_a_stop_never_overwrites_an_earlier_runs_checkpoint(project):
    project.stock(name="model", seed=8, train_steps=2)
    before = project.weights(step=2)
    planted = on_trainer(gradient_hook("generator.bias", [3], one_nan))
    assert project.train(log_gradients=True, prepare=planted, expect=3).lines(
        "weights are in model_stopped"
    )
    project.stock(train_steps=2)
    project.assert_same_weights("model_stopped", step=2)
    torch.testing.assert_close(project.weights(step=2), before, atol=0, rtol=0)
    project.train(log_gradients=True, train_from=str(project.path("model_stopped", 2)))
    assert project.run().steps()["skipped"].tolist() == [False] * 3


@pytest.mark.parametrize("model", MODELS)
def test_trace_is_the_same_alone_and_among_others_and_score_is_validation(project, model):
    sources, targets = lines_for(model)
    valid = project.write_corpus("valid", list(zip(sources, targets or sources, strict=True)))
    corpora = {"train": {"path_src": "train.src", "path_tgt": "train.tgt"}, "valid": valid}
    data = {
        name: {k: v for k, v in of_corpus.items() if targets or k != "path_tgt"}
        for name, of_corpus in corpora.items()
    }
    keys = project.MODELS[model] | {"data": data, "valid_steps": 3, "valid_batch_size": 1}
    (logged,) = project.stock(name="model", **keys).lines("Validation perplexity")

    together = trace(project.path(), sources, targets, flow=True).sentences
    for index in (0, 3):
        (alone,) = trace(project.path(), [sources[index]], targets and [targets[index]]).sentences
        torch.testing.assert_close(together[index].states, alone.states, atol=1e-5, rtol=1e-4)
    frame = score(project.path(), sources, targets)
    assert frame["tokens"].tolist() == [len(line.split()) + 1 for line in targets or sources]
    assert frame["loss"].tolist() == pytest.approx(
        [-s.log_probs.mean().item() for s in together], rel=1e-5
    )
    loss = torch.tensor((frame["loss"] * frame["tokens"]).sum() / frame["tokens"].sum())
    assert loss.exp().item() == pytest.approx(float(logged.split()[-1]), rel=1e-4)


def test_several_checkpoints_give_a_step_each(project):
    project.stock(name="model", save_checkpoint_steps=1)
    models = [project.path(step=step) for step in (3, 1)]
    flags = ["-src", "probe.src", "-decode", "-attribute", "saliency", "-output", "traced"]
    project.command("trace", "-model", *models, *flags)
    run = open_run(project / "traced")
    assert run.steps()["step"].tolist() == run.state_steps == [1, 3]
    for step in (1, 3):
        expected = trace(
            project.path(step=step), project.lines("probe")[0], decode=True, attribute="saliency"
        )
        torch.testing.assert_close(run.sentences(step)[1].states, expected.sentences[1].states)
    assert project.command("trace", "-model", models[0], models[0], *flags, expect=2).lines(
        "both of step 3"
    )


@pytest.mark.parametrize(("workers", "ranks"), [(0, 1), (2, 1), (3, 1), (2, 2)])
def test_every_origin_points_at_the_text_that_was_trained(project, workers, ranks):
    pairs = {"first": sentence_pairs(37, seed=2), "second": sentence_pairs(23, seed=3)}
    data = {name: project.write_corpus(name, of_corpus) for name, of_corpus in pairs.items()}
    keys = {
        "data": data,
        "num_workers": workers,
        "bucket_size": 20,
        "train_steps": 14,
        "accum_count": 2,
        **project.FILTER,
    }
    keys |= {"gradlog_sentences": "all", "gradlog_state_every": 1, "gradlog_states": "attention"}
    prepare = two_ranks() if ranks > 1 else forked_workers
    project.train(log_hidden_states=True, prepare=prepare, **keys, **TWO_RANKS if ranks > 1 else {})
    run, seen = project.run(), []
    for step in range(1, 15):
        sentences = list(run.sentences(step))
        assert [s.origin for s in sentences] == list(
            run.batch(step).itertuples(index=False, name=None)
        )
        for sentence in sentences:
            corpus, line = sentence.origin
            assert pairs[corpus][line - 1] == (" ".join(sentence.src), " ".join(sentence.tgt[:-1]))
            assert len(sentence.src) <= 7
            seen.append(sentence.origin)
    assert len(seen) > len(set(seen)) > 15  # The corpora have wrapped round.
    assert {corpus for corpus, _ in seen} == set(pairs)


def tagged(project, source_tag):
    # Eole's tags need a tokeniser before them.
    transforms = [*project.FILTER["transforms"][:-1], "prefix", "suffix"]
    files = {"path_src": "train.src", "path_tgt": "train.tgt", "transforms": transforms}
    return files | {
        "src_prefix": source_tag,
        "tgt_prefix": "A",
        "src_suffix": "j",
        "tgt_suffix": "J",
    }


def tokeniser(project):
    return {"transforms_configs": project.FILTER.get("transforms_configs")}


# Eole's suffix transform crashes unless some corpus has no suffix.
UNTAGGED = {"valid": {"path_src": "probe.src", "path_tgt": "probe.tgt", "transforms": ["suffix"]}}
UNTAGGED["valid"] |= {"src_suffix": "", "tgt_suffix": ""}


def test_a_models_tags_are_added_once(project):
    project.write("probe.src", "b c\na b c j\n")
    project.write("probe.tgt", "B C\nA B C J\n")
    project.train(
        data={"one": tagged(project, "a"), **UNTAGGED},
        **tokeniser(project),
        log_hidden_states=True,
        **PROBES,
    )
    lines = project.lines("probe")
    for sentences in (trace(project.path(), *lines).sentences, project.run().sentences(1, "probe")):
        assert [sentence.text for sentence in sentences] == ["a b c j => A B C J </s>"] * 2
    scores = score(project.path(), *lines)
    assert scores["tokens"].tolist() == [5, 5] and scores["loss"].nunique() == 1


def test_where_the_corpora_have_different_tags_the_user_is_asked(project):
    data = {"one": tagged(project, "a"), "two": tagged(project, "e"), **UNTAGGED}
    project.train(data=data, **tokeniser(project))

    def source(line, **keys):
        return " ".join(trace(project.path(), [line], **keys).sentences[0].src)

    assert source("b c", corpus="two") == source("e b c j") == "e b c j"
    with pytest.raises(GradlogError, match="with corpus: one, two"):
        source("b c")
    with pytest.raises(GradlogError, match="has no corpus three"):
        source("b c", corpus="three")
    words = ["trace", "-model", project.path(), "-src", "probe.src", "-output", "out"]
    assert project.command(*words, expect=2).lines("with -corpus: one, two")
    project.command(*words, "-corpus", "one")
    keys = {"data": data, "log_hidden_states": True, **PROBES, **tokeniser(project)}
    assert project.train(expect=2, **keys).lines("with gradlog_probe_corpus")
    project.train(gradlog_probe_corpus="two", **keys)
    assert project.run().sentences(1, "probe")[0].src[0] == "e"
