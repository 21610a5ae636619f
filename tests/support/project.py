"""A folder with a tiny corpus, in which tests run our commands and stock's."""

import os
import random
import sys
from collections import Counter
from pathlib import Path

import onmt.bin.train
import pytest
import torch
import torch._dynamo  # Optimizers import this on first use, which takes seconds in each fork.
import yaml

from onmt_gradlog import open_run
from onmt_gradlog.cli import main as reader_command
from onmt_gradlog.cli import train as train_command
from onmt_gradlog.opennmt import commands  # noqa: F401
from tests.support.process import Process

ROOT = Path(__file__).parents[2]
VERSION = tuple(int(part) for part in onmt.__version__.split("."))
SIZE_KEY = "hidden_size" if VERSION >= (3,) else "rnn_size"

SWITCHES = {"log_gradients": True, "log_updates": True, "log_hidden_states": True}
EVERY_STEP = {
    **SWITCHES,
    "gradlog_every": 1,
    "gradlog_histogram_every": 1,
    "gradlog_state_every": 1,
    "gradlog_tensor_every": 1,
}
PROBES = {"gradlog_probe_src": "probe.src", "gradlog_probe_tgt": "probe.tgt"}

TRANSFORMER = {
    "encoder_type": "transformer",
    "decoder_type": "transformer",
    "position_encoding": True,
    "heads": 2,
    "transformer_ff": 24,
}
LANGUAGE_MODEL = {
    **TRANSFORMER,
    "model_task": "lm",
    "encoder_type": "transformer_lm",
    "decoder_type": "transformer_lm",
    "share_vocab": True,
    "tgt_vocab": None,
    "data": {"corpus_1": {"path_src": "train.src"}},
}
MODELS = {
    "lstm": {},
    "bilstm-bridge": {"encoder_type": "brnn", "bridge": True, "layers": 3},
    "lstm-fused": {"input_feed": 0},
    "bigru": {"rnn_type": "GRU", "encoder_type": "brnn"},
    "bigru-fused": {"rnn_type": "GRU", "encoder_type": "brnn", "input_feed": 0, "bridge": True},
    "copy": {"encoder_type": "brnn", "copy_attn": True},
    "coverage": {"coverage_attn": True, "lambda_coverage": 1, "context_gate": "both"},
    "no-attention": {"global_attention": "none"},
    "mean": {"encoder_type": "mean"},
    "cnn": {"encoder_type": "cnn", "decoder_type": "cnn"},
    "transformer": TRANSFORMER,
    "language-model": LANGUAGE_MODEL,
}
_CORE_MODELS = ("bilstm-bridge", "bigru-fused", "copy", "cnn", "transformer", "language-model")

SOURCE_WORDS = [*"abcdefghij", "</script>", "<b>", "&quot;"]
TARGET_WORDS = [*"ABCDEFGHIJ", "größer", "<!--", "a"]


def models(*names):
    """Parameters for a test; the older releases run a spread of them."""
    return [
        pytest.param(name, marks=[pytest.mark.core] * (name in _CORE_MODELS))
        for name in names or MODELS
    ]


def sentence_pairs(count, seed):
    """Of unequal lengths on both sides, so that every batch has padding."""
    generator = random.Random(seed)
    pairs = []
    for _ in range(count):
        ids = [generator.randrange(len(SOURCE_WORDS)) for _ in range(generator.randint(3, 8))]
        extra = ["A"] * generator.randrange(3)
        source, target = [SOURCE_WORDS[i] for i in ids], [TARGET_WORDS[i] for i in ids] + extra
        pairs.append((" ".join(source), " ".join(target)))
    return pairs


class Project:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.pairs = sentence_pairs(64, seed=0)
        for name, pairs in (("train", self.pairs), ("probe", sentence_pairs(3, seed=1))):
            for side, lines in zip(("src", "tgt"), zip(*pairs, strict=True), strict=True):
                self.write(f"{name}.{side}", "\n".join(lines) + "\n")
        for side in ("src", "tgt"):
            counts = Counter(self.read(f"train.{side}").split())
            self.write(f"vocab.{side}", "".join(f"{w}\t{n}\n" for w, n in counts.most_common()))

    def __truediv__(self, name):
        return self.folder / name

    def write(self, name, text):
        (self / name).write_text(text, encoding="utf-8")

    def read(self, name):
        return (self / name).read_text(encoding="utf-8")

    def config(self, name="model", **keys):
        """Writes `<name>.yaml`, whose run saves under `name`. A key set to None is left out."""
        config = {
            "data": {
                "corpus_1": {"path_src": "train.src", "path_tgt": "train.tgt", "weight": 1},
                "valid": {"path_src": "probe.src", "path_tgt": "probe.tgt"},
            },
            "src_vocab": "vocab.src",
            "tgt_vocab": "vocab.tgt",
            "save_model": name,
            "save_data": "data",
            SIZE_KEY: 16,
            "word_vec_size": 16,
            "layers": 2,
            "param_init": 0.3,
            "dropout": 0.3,
            "batch_size": 5,
            "bucket_size": 64,
            "num_workers": 0 if VERSION >= (3,) else None,
            "train_steps": 3,
            "seed": 7,
            **keys,
        }
        config = {key: value for key, value in config.items() if value is not None}
        self.write(f"{name}.yaml", yaml.safe_dump(config, sort_keys=False))
        return f"{name}.yaml"

    def start(self, main, argv, prepare=None):
        def run():
            sys.argv = ["command", *map(str, argv)]
            if prepare:
                prepare()
            main()

        return Process(run, self.folder)

    def launch(self, *argv, prepare=None):
        return self.start(train_command.main, argv, prepare)

    def train(self, *flags, name="model", prepare=None, expect=0, **keys):
        """`onmt-train-gradlog`. `prepare` runs first, in the new process."""
        return self.launch("-config", self.config(name, **keys), *flags, prepare=prepare).wait(
            expect
        )

    def stock(self, name="stock", prepare=None, expect=0, **keys):
        """`onmt_train`."""
        argv = ["-config", self.config(name, **keys)]
        return self.start(onmt.bin.train.main, argv, prepare).wait(expect)

    def command(self, *argv, expect=0):
        """`onmt-gradlog`."""
        return self.start(reader_command.main, argv).wait(expect)

    def run(self, name="model"):
        return open_run(self / f"{name}_gradlog")

    def checkpoint(self, name="model", step=3):
        return torch.load(self / f"{name}_step_{step}.pt", weights_only=False)

    def weights(self, name="model", step=3):
        saved = self.checkpoint(name, step)
        return {**saved["model"], **{f"generator.{k}": v for k, v in saved["generator"].items()}}

    def assert_same_weights(self, first="model", second="stock", step=3):
        ours, theirs = self.weights(first, step), self.weights(second, step)
        assert ours.keys() == theirs.keys()
        assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []


def release_folder(version):
    """The folder that holds a release's `onmt` package."""
    if version == onmt.__version__:
        return Path(onmt.__file__).parents[1]
    folder = Path(os.environ.get("GRADLOG_RELEASES", ROOT / ".venv/releases")) / version
    if not folder.is_dir():
        pytest.skip(f"OpenNMT-py {version} is not installed; tests/run.sh does that")
    return folder
