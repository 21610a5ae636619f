"""A folder with a tiny corpus, in which tests run commands. It needs no framework."""

import random
import sys
from collections import Counter
from pathlib import Path

import torch
import torch._dynamo

import onmt_gradlog.cli.checking
import onmt_gradlog.cli.checkpoints
import onmt_gradlog.cli.runs  # noqa: F401
from onmt_gradlog import open_run
from onmt_gradlog.cli import main as reader_command
from onmt_gradlog.measure.statistics import summarize
from tests.support.process import Process

# Like the imports above, loading the kernel would take each fork a second.
summarize([torch.ones(1)])

ROOT = Path(__file__).parents[2]

SWITCHES = {"log_gradients": True, "log_updates": True, "log_hidden_states": True}
EVERY_STEP = {
    **SWITCHES,
    "gradlog_every": 1,
    "gradlog_histogram_every": 1,
    "gradlog_state_every": 1,
    "gradlog_tensor_every": 1,
}
PROBES = {"gradlog_probe_src": "probe.src", "gradlog_probe_tgt": "probe.tgt"}

SOURCE_WORDS = [*"abcdefghij", "</script>", "<b>", "&quot;"]
TARGET_WORDS = [*"ABCDEFGHIJ", "größer", "<!--", "a"]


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


class Workspace:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.pairs = sentence_pairs(64, seed=0)
        self.write_corpus("train", self.pairs)
        self.write_corpus("probe", sentence_pairs(3, seed=1))
        for side in ("src", "tgt"):
            counts = Counter(self.read(f"train.{side}").split())
            self.write(f"vocab.{side}", "".join(f"{w}\t{n}\n" for w, n in counts.most_common()))

    def __truediv__(self, name):
        return self.folder / name

    def write(self, name, text):
        (self / name).write_text(text, encoding="utf-8")

    def write_corpus(self, name, pairs):
        for side, lines in zip(("src", "tgt"), zip(*pairs, strict=True), strict=True):
            self.write(f"{name}.{side}", "\n".join(lines) + "\n")
        return {"path_src": f"{name}.src", "path_tgt": f"{name}.tgt", "weight": 1}

    def read(self, name):
        return (self / name).read_text(encoding="utf-8")

    def lines(self, name):
        return [self.read(f"{name}.{side}").splitlines() for side in ("src", "tgt")]

    def start(self, main, argv=(), prepare=None):
        def run():
            sys.argv = ["command", *map(str, argv)]
            if prepare:
                prepare()
            main()

        return Process(run, self.folder)

    def command(self, *argv, expect=0, prepare=None):
        """`onmt-gradlog`."""
        return self.start(reader_command.main, argv, prepare).wait(expect)

    def run(self, name="model"):
        return open_run(self / f"{name}_gradlog")


class Trainings(Workspace):
    """A subclass gives one framework's two commands, its config and its checkpoints."""

    def launch(self, *argv, prepare=None):
        return self.start(type(self).ours, argv, prepare)

    def train(self, *flags, name="model", prepare=None, expect=0, **keys):
        """Our command. `prepare` runs first, in the new process."""
        config = self.config(name, **keys)
        if "transformer" in self.read(config) and "gradlog_ignore" not in keys:
            # Most of the tests' Transformers keep an RNN's defaults, and are not meant to learn.
            flags += "-gradlog_ignore", "bad_initialization", "bad_schedule"
        return self.launch("-config", config, *flags, prepare=prepare).wait(expect)

    def check(self, expect=0, **keys):
        """`check -config`. Returns what it printed, and the run that it wrote."""
        words = "-config", self.config(**keys), "-output", "checked_gradlog"
        return self.command("check", *words, expect=expect), self.run("checked")

    def stock(self, name="stock", prepare=None, expect=0, **keys):
        """The framework's own."""
        argv = ["-config", self.config(name, **keys)]
        return self.start(type(self).theirs, argv, prepare).wait(expect)

    def assert_same_weights(self, first="model", second="stock", step=3):
        ours, theirs = self.weights(first, step), self.weights(second, step)
        assert ours.keys() == theirs.keys()
        assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []
