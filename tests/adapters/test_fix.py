"""`fix`: the new config has the cures, trains better, and leaves the user's files alone."""

import yaml

from onmt_gradlog import open_run
from tests.adapters.test_check import DEFAULT_OPTIMIZER, DEFAULT_WEIGHTS, PAIRS, healthy  # noqa: F401
from tests.support.translations import spelled_pairs


def fix(project, config, *flags, expect=0):
    result = project.command(
        "fix", "-config", config, "-output", "fixed.yaml", *flags, expect=expect
    )
    return result, yaml.safe_load(project.read("fixed.yaml"))


def accuracy_of(project, config, name):
    project.launch("-config", config, "-log_all").wait()
    scores = open_run(project / f"{name}_gradlog").validation()
    return scores.query("metric == 'accuracy'")["value"].iloc[-1]


def test_a_healthy_config_stays_as_it_is(project, healthy):  # noqa: F811
    config = project.config(**healthy)
    assert fix(project, config)[0].lines("the same config")
    assert project.read("fixed.yaml") == project.read(config)
    assert project.command("fix", "-config", config, "-output", config, expect=2).lines("inputs")


def test_the_cured_config_keeps_its_comments_and_learns(project, healthy):  # noqa: F811
    keys = healthy | DEFAULT_WEIGHTS | DEFAULT_OPTIMIZER | {"train_steps": 120, "valid_steps": 120}
    config = project.config(**keys)
    project.write(
        config, "# Mine.\n" + project.read(config).replace("seed: 7", "seed: 7  # Lucky.")
    )
    result, _ = fix(project, config)
    text = project.read("fixed.yaml")
    assert text.startswith("# Mine.\ndata:\n  corpus_1:\n") and "seed: 7  # Lucky." in text
    assert result.lines("meant for an RNN") and result.lines("optim: adam")
    project.command("check", "-config", "fixed.yaml")
    faulty = accuracy_of(project, config, "model")
    assert accuracy_of(project, "fixed.yaml", "model_fixed") > max(80, 2 * faulty)


def test_data_is_repaired_in_new_files(project, healthy):  # noqa: F811
    pairs = sorted(spelled_pairs(3000, longest=3) + PAIRS[:100])
    project.write_corpus("train", pairs)
    project.write_corpus("probe", [pair for pair in PAIRS[:100] if len(pair[0]) > 8])
    project.write("vocab.src", "z\t9\n")
    before = {name: project.read(name) for name in ("train.src", "train.tgt", "vocab.src")}
    _, fixed = fix(project, project.config(**healthy))
    assert {name: project.read(name) for name in before} == before
    files = fixed["data"]["corpus_1"]
    new = list(
        zip(*(project.read(files[f"path_{s}"]).splitlines() for s in ("src", "tgt")), strict=True)
    )
    held_out = set(zip(*project.lines("probe"), strict=True))
    assert sorted(new) == [pair for pair in pairs if pair not in held_out] != new
    assert "a\t" in project.read(fixed["src_vocab"])


def test_a_new_vocabulary_has_no_empty_token(project, healthy):  # noqa: F811
    project.write("train.src", project.read("train.src").replace(" ", "  ", 3))
    project.write("vocab.src", "z\t9\n")
    _, fixed = fix(project, project.config(**healthy))
    tokens = [line.split("\t")[0] for line in project.read(fixed["src_vocab"]).splitlines()]
    assert "a" in tokens and all(tokens)


def test_a_lost_line_needs_a_person(project, healthy):  # noqa: F811
    project.write("train.tgt", project.read("train.tgt").partition("\n")[2])
    result, fixed = fix(project, project.config(**healthy | {"warmup_steps": 8000}), expect=4)
    assert result.lines("1 problem needs a person") and result.lines("Compare the two files")
    assert fixed.get("training", fixed)["warmup_steps"] == 200


def test_a_runs_rate_is_measured_and_tried(project, healthy):  # noqa: F811
    keys = project.LEARNERS["rnn"] | {"learning_rate": 1e-6, "train_steps": 102, "batch_size": 16}
    project.train(**keys, log_all=True)
    shown = project.command("show", "model_gradlog")
    assert shown.lines("onmt-gradlog fix -config model.yaml -output model_fixed.yaml -run")
    result, fixed = fix(project, "model.yaml", "-try", 60)
    assert 1e-3 <= float(fixed.get("training", fixed)["learning_rate"]) <= 1e-2
    old, new = (float(result.lines(f"{age} config  ")[0].split()[-1]) for age in ("old", "new"))
    assert new < old / 1.2
    assert fix(project, project.config(**keys | {"learning_rate": 0.01}))[0].lines("is not used")
