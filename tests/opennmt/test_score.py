"""`score`, against one plain backward pass for each line."""

import os
import signal
import socket

import pandas as pd
import pytest
import torch

from onmt_gradlog import GradlogError, score
from onmt_gradlog.analysis import score_job
from onmt_gradlog.cli.main import main
from onmt_gradlog.cli.score_summary import ScoreSummary
from tests.support.plain_model import Plain
from tests.support.project import MODELS, models
from tests.support.workspace import sentence_pairs

PAIRS = sentence_pairs(9, seed=5)
EXPLAINED = [["a b c", "d e"], ["A A C", "D D D"], ["A B C", "D E"]]
TIED = {"share_vocab": True, "share_embeddings": True, "share_decoder_embeddings": True}


def noise_scale(gradients):
    count, mean = len(gradients), gradients.mean(dim=0)
    trace_of_covariance = gradients.var(dim=0).sum()
    return (trace_of_covariance / (mean @ mean - trace_of_covariance / count)).item()


@pytest.mark.parametrize("model", models("lstm", "bigru-fused", "cnn", "transformer", "coverage"))
def test_every_column_equals_a_plain_backward_pass(project, model):
    keys = MODELS[model] | (TIED if model == "transformer" else {})
    project.stock(name="model", label_smoothing=0.1, **keys)
    plain, lines = Plain(project), list(zip(*PAIRS, strict=True))
    losses, gradients = zip(*(plain.loss_and_gradient(*pair) for pair in PAIRS), strict=True)
    gradients = torch.stack(gradients)
    wrong, right = (
        sum(plain.loss_and_gradient(*p)[1] for p in zip(EXPLAINED[0], outputs, strict=True))
        for outputs in EXPLAINED[1:]
    )

    frame = score(project.path(), *lines, grad_norm=True, explain=EXPLAINED)
    assert list(frame) == ["corpus", "line", "tokens", "loss", "grad_norm", "influence"]
    assert (frame["loss"] * frame["tokens"]).tolist() == pytest.approx(losses, rel=1e-5)
    assert frame["grad_norm"].tolist() == pytest.approx(gradients.norm(dim=1).tolist(), rel=1e-4)
    assert frame.attrs["noise_scale"] == pytest.approx(noise_scale(gradients), rel=1e-3)
    for found, direction in (
        (frame, wrong - right),
        (score(project.path(), *lines, explain=EXPLAINED), wrong - right),
        (score(project.path(), *lines, explain=EXPLAINED[:2]), wrong),
    ):
        expected = gradients @ direction
        assert found["influence"].tolist() == pytest.approx(
            expected.tolist(), abs=1e-4 * expected.abs().max().item()
        )


@pytest.fixture
def config(project):
    project.stock(name="model")
    spoilt = [("", "A"), ("a " * 1025, "A"), ("a " * 60_000, "A"), ("a \x1b[2J", "J " * 9)]
    data = {
        "clean": project.write_corpus("clean", PAIRS),
        "=web": project.write_corpus("web", spoilt + project.pairs[:20]),
    }
    return project.config("both", data=data | {"valid": data["clean"]})


def table(project, name="scores.tsv"):
    return pd.read_csv(project / name, sep="\t")


def test_the_command_scores_each_training_corpus(project, config):
    result = project.command(
        "score", "-model", project.path(), "-config", config, "-output", "scores.tsv", "-grad_norm"
    )
    found, plain = table(project), Plain(project)
    assert found["corpus"].tolist() == ["clean"] * 9 + ["'=web"] * 24
    assert found["line"].tolist() == [*range(1, 10), *range(1, 25)]
    assert found[found["loss"].isna()].dropna(axis=1)["line"].tolist() == [1, 2, 3]
    assert result.lines("3 empty or overlong pairs")

    web = [("a \x1b[2J", "J " * 9), *project.pairs[:20]]
    gradients = [
        torch.stack([plain.loss_and_gradient(*pair)[1] for pair in corpus])
        for corpus in (PAIRS, web)
    ]
    cosine = torch.cosine_similarity(*(of_corpus.sum(dim=0) for of_corpus in gradients), dim=0)
    assert result.lines(f"{cosine:.3f}  clean and =web")
    assert result.lines(f"Noise scale: {noise_scale(torch.cat(gradients)):.1f} sentences")
    worst = [line.split()[:4] for line in result.lines(" => ")]
    expected = found.nlargest(10, "loss").itertuples()
    assert worst == [
        [f"{r.loss:.3f}", r.corpus.lstrip("'") + ",", "line", f"{r.line}:"] for r in expected
    ]
    clean = found[:9]
    assert result.lines(
        f"{(clean['loss'] * clean['tokens']).sum() / clean['tokens'].sum():.3f}  clean (9 lines)"
    )
    assert "\x1b[2J" not in result.log


def test_the_command_prints_the_most_influential_lines(project):
    project.stock(name="model")
    project.write_corpus("all", [*project.pairs[:40], ("a \0 b", "A B")])
    project.write_corpus("wrong", [("a b c", "A A C")])
    flags = ["score", "-model", project.path(), "-src", "all.src", "-tgt", "all.tgt"]
    flags += ["-explain_src", "wrong.src", "-explain_tgt", "wrong.tgt", "-output", "scores.tsv"]

    result, found = project.command(*flags), table(project)
    assert found["influence"].notna().sum() == 41  # Training takes a line with a NUL too.
    ends = [
        *found.query("influence > 0").nlargest(10, "influence").itertuples(),
        *found.query("influence < 0").nsmallest(10, "influence").itertuples(),
    ]
    assert [line.split()[:4] for line in result.lines(" => ")] == [
        [f"{row.influence:.3g}", "all.src,", "line", f"{row.line}:"] for row in ends
    ]
    assert result.lines("teach against it") and not result.lines("worst lines")
    assert project.command(*flags, "-explain_ref", "wrong.tgt").lines("None has a positive")


def test_blank_lines_at_the_end_of_one_side_are_passed_over(project):
    project.stock(name="model")
    sources, targets = ["a b", "c"], ["A B", "C"]
    clean = score(project.path(), sources, targets)
    assert score(project.path(), [*sources, "", " "], targets).equals(clean)
    assert score(project.path(), sources, [*targets, ""]).equals(clean)
    with pytest.raises(GradlogError, match=r"has 2 lines and \S+ has 5"):
        score(project.path(), [*sources, "", "d", ""], targets)


def small_windows():
    score_job.WINDOW = 5


def test_two_ranks_give_the_same_table_as_one_process(project, config):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def as_rank(rank):
        small_windows()
        os.environ.update(
            RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
        )

    flags = ["score", "-model", project.path(), "-config", config, "-grad_norm"]
    flags += ["-explain_src", "probe.src", "-explain_tgt", "probe.tgt", "-output"]
    ranks = [
        project.start(main, [*flags, "two.tsv"], lambda rank=rank: as_rank(rank)) for rank in (0, 1)
    ]
    first, second = (rank.wait() for rank in ranks)
    alone = project.command(*flags, "one.tsv", prepare=small_windows)
    assert project.read("two.tsv") == project.read("one.tsv")
    assert first.log.split("by influence:")[1] == alone.log.split("by influence:")[1]
    assert not second.lines("by influence")


@pytest.mark.parametrize(
    ("sent", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_an_interrupted_job_leaves_no_table(project, config, sent, code):
    def interrupt():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        ScoreSummary.add = lambda *_: os.kill(os.getpid(), sent)

    project.command(
        "score",
        "-model",
        project.path(),
        "-config",
        config,
        "-output",
        "scores.tsv",
        prepare=interrupt,
        expect=code,
    )
    left = [path.suffix for path in project.folder.glob("scores*")]
    assert left == ([".partial"] if code < 0 else [])


def test_bad_usage(project, config):
    for flags, message in (
        ("", "give -src and -tgt, or -config"),
        ("-src probe.src", "needs its translations"),
        ("-src probe.src -tgt train.tgt", "has 3 lines and train.tgt has 64"),
        ("-src probe.src -tgt probe.tgt -explain_src probe.src", "needs both"),
        ("-src probe.src -tgt probe.tgt -output probe.tgt", "is one of the inputs"),
        ("-config vocab.src", "vocab.src"),
    ):
        words = ["score", "-model", project.path(), "-output", "scores.tsv", *flags.split()]
        assert project.command(*words, expect=2).lines(message)
    assert list(project.folder.glob("scores*")) == []
    with pytest.raises(GradlogError, match="explain must be"):
        score(project.path(), ["a"], ["A"], explain="a")


def test_a_nan_is_written_as_nan_and_pandas_reads_any_corpus_name(project):
    project.stock(name="model")
    saved = project.checkpoint()
    table = next(weight for name, weight in saved["model"].items() if "emb_luts" in name)
    table[saved["vocab"]["src"].index("a")] = float("nan")
    torch.save(saved, project.path())
    corpus = project.write_corpus("odd", [("a b", "A"), ("b c", "B"), ("", "C")])
    config = project.config("odd", data={'"web': corpus, 'x"y\tz': corpus})
    project.command("score", "-model", project.path(), "-config", config, "-output", "scores")
    scores = pd.read_table(project / "scores", keep_default_na=False)
    assert scores["corpus"].tolist() == ['"web'] * 3 + ['x"y\\tz'] * 3
    first, second, third = scores["loss"][:3]
    assert (first, float(second) > 0, third) == ("nan", True, "")
