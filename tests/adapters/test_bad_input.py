"""Bad input exits 2 with its cause, and destroys nothing."""

import gzip
import os
import random

import pytest
import yaml

from onmt_gradlog import GradlogError, score
from onmt_gradlog.options import TABLE

VALUES = [
    *(None, True, False, 0, -1, 1, 2.5, 1e30, float("nan"), float("inf"), 10**30),
    *("", " ", "word", "two words", "-x", "*", "[", "a\0b", "\ud800", "\x1b[2J", "x" * 5000),
    *("train.src", ".", "train.src/x", yaml.safe_load("2026-01-01"), b"bytes"),
    *([], [1], ["*"], [[]], [None], [{}], [{"use": 1}], [{"use": "scale", "options": 3}]),
    *({}, {"a": 1}, {1: None}, {"use": None}, {"a": {"path_src": 3}}, {"a": {"b": []}}),
]


def trains_or_exits_2(project, changes):
    config = yaml.safe_load(project.read(project.config(log_hidden_states=True, train_steps=1)))
    project.write("odd.yaml", yaml.safe_dump(config | changes, sort_keys=False))
    result = project.launch("-config", "odd.yaml").wait(None)
    assert result.code in (0, 2), (changes, result.log[-3000:])
    assert "Traceback" not in result.log, (changes, result.log[-3000:])
    assert "\x1b" not in result.log, changes


def test_any_value_of_any_of_our_keys_trains_or_exits_2(project):
    generator = random.Random(0)
    for key in TABLE:
        for value in generator.sample(VALUES, 3):
            trains_or_exits_2(project, {key: value})


def test_any_value_of_a_section_trains_or_exits_2(project):
    generator = random.Random(0)
    sections = ["data", "transforms"]
    if project.FRAMEWORK == "Eole":
        sections += ["model", "training", "transforms_configs"]
    for section in sections:
        for value in generator.sample(VALUES, 12):
            if (section, value) != ("training", {}):  # That trains, for 100,000 steps.
                trains_or_exits_2(project, {section: value})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data": {"valid": {"path_src": "probe.src"}}}, "names no training corpus"),
        ({"transforms": ["sentencepeice"]}, "the nearest is sentencepiece"),
        ({"gradlog_dir": "a\0b"}, "gradlog_dir: must be a path without a NUL"),
        ({"log_file": "train.src"}, "log_file: train.src is one of the inputs"),
    ],
)
def test_a_bad_config_is_told_its_cause(project, keys, message):
    corpus = project.read("train.src")
    assert project.train(log_gradients=True, **keys, expect=2).lines(message)
    assert project.read("train.src") == corpus


def test_a_place_for_checkpoints_that_is_a_file_is_refused_before_training(project):
    key = "model_path" if project.FRAMEWORK == "Eole" else "save_model"
    keys = {key: "train.src/model", "gradlog_dir": "record"}
    assert project.train(log_gradients=True, **keys, expect=2).lines(f"{key}: train.src is a file")
    assert not (project / "record").exists()


def test_a_checkpoint_cut_at_any_length_is_called_damaged(project):
    project.stock(name="model")
    path, generator = project.path(), random.Random(0)
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        whole = file.read_bytes()
        lengths = [0, 1, min(20_000, len(whole) - 2), *generator.sample(range(len(whole) - 1), 12)]
        for length in lengths:
            file.write_bytes(whole[:length])
            with pytest.raises(GradlogError, match="damaged"):
                score(path, ["a b"], ["A B"])
        file.write_bytes(whole)


def test_no_command_writes_over_a_file_that_it_was_given(project):
    project.train(log_hidden_states=True)
    model = project.path()
    weights = model / "model.00.safetensors" if model.is_dir() else model
    steps = next(project.folder.glob("model_gradlog/launch*/steps.tsv"))
    os.link(project / "train.tgt", project / "linked")
    scoring = ["score", "-model", model, "-config", "model.yaml"]
    commands = [(scoring, name) for name in ("probe.src", "vocab.tgt", "linked", "model.yaml")]
    commands += [
        (scoring, weights),
        (["report", "model_gradlog"], steps),
        (["report", "model_gradlog"], "train.src"),
        (["export", "model_gradlog", "-format", "npz"], next(steps.parent.glob("sentences/*"))),
    ]
    if project.FRAMEWORK == "OpenNMT-py":
        commands.append((["translate", "-model", model, "-src", "probe.src"], "probe.src"))

    def contents():
        files = (path for path in project.folder.rglob("*") if path.suffix != ".log")
        return {path: path.read_bytes() for path in files if path.is_file()}

    before = contents()
    for words, output in commands:
        assert project.command(*words, "-output", output, expect=2).lines("is one of the inputs")
    assert contents() == before


@pytest.mark.parametrize(
    ("corpus", "message"),
    [
        ({"transforms": ["bpee"]}, "there is no transform bpee; the nearest is bpe"),
        ({"transforms": ["bpe"]}, "must have been trained with these transforms"),
        ({"transforms": ["onmt_tokenize"]}, "must have been trained with these transforms"),
        ({"transforms": ["sentencepiece"]}, "must have been trained with these transforms"),
        ({"path_src": "train.src.gz"}, "train.src.gz is compressed with gzip"),
    ],
)
def test_score_names_what_is_wrong_with_a_configs_corpus(project, corpus, message):
    project.stock(name="model")
    (project / "train.src.gz").write_bytes(gzip.compress(project.read("train.src").encode()))
    data = {"c": {"path_src": "train.src", "path_tgt": "train.tgt"} | corpus}
    flags = ["-model", project.path(), "-config", project.config("other", data=data)]
    assert project.command("score", *flags, "-output", "scores", expect=2).lines(message)


def test_a_folders_escape_code_never_reaches_the_terminal(project):
    name = "run\x1b[2J"
    logs = [project.train(log_gradients=True, gradlog_dir=name).log for _ in range(2)]
    logs += [project.command(*words).log for words in (["show", name], ["report", name])]
    flags = ["-model", project.path(), "-src", "probe.src", "-output", name]
    logs.append(project.command("trace", *flags).log)
    assert all("run\\x1b[2J" in log and "\x1b[2J" not in log for log in logs)
