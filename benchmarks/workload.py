"""The corpus, the models and the cases that the benchmarks share."""

import itertools
import random
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

MODELS: dict[str, dict[str, Any]] = {
    # OpenNMT's default: 2 layers of 500 units, SGD, 64 sentences. At its own rate of 1 the first
    # steps spike, and a spike's replay is no part of a step's usual cost.
    "lstm": {"learning_rate": 0.1},
    "small-lstm": {"hidden_size": 128, "word_vec_size": 128},
    "first-run": {
        "encoder_type": "brnn",
        "hidden_size": 64,
        "word_vec_size": 64,
        "batch_size": 32,
        "optim": "adam",
        "learning_rate": 0.005,
    },
    "transformer": {
        "encoder_type": "transformer",
        "decoder_type": "transformer",
        "position_encoding": True,
        "layers": 6,
        "hidden_size": 512,
        "word_vec_size": 512,
        "heads": 8,
        "transformer_ff": 2048,
        "dropout": 0.1,
        "param_init": 0,
        "param_init_glorot": True,
        "optim": "adam",
        "learning_rate": 0.0001,
        "max_grad_norm": 0,
    },
}
MODELS["small-transformer"] = MODELS["transformer"] | {
    "layers": 2,
    "hidden_size": 48,
    "word_vec_size": 48,
    "heads": 4,
    "transformer_ff": 96,
    "batch_size": 32,
    "learning_rate": 0.003,
}

TITLES = {"lstm": "Default LSTM", "transformer": "Transformer-base"}

SWITCHES = {"log_gradients": True, "log_updates": True, "log_hidden_states": True}
DEFAULTS = {
    **SWITCHES,
    "gradlog_every": 100,
    "gradlog_histogram_every": 1000,
    "gradlog_state_every": 1000,
}
OURS: dict[str, dict[str, Any]] = {
    "defaults": DEFAULTS,
    "statistics": {
        "log_gradients": True,
        "log_updates": True,
        "gradlog_every": 1,
        "gradlog_histogram_every": 0,
    },
    "histograms": {"log_gradients": True, "gradlog_every": 1, "gradlog_histogram_every": 1},
    "states": {"log_hidden_states": True, "gradlog_state_every": 1},
}


class Workload:
    def __init__(self, folder: Path, src: Path | None, tgt: Path | None, gpu: bool) -> None:
        self.folder = folder
        self.gpu = gpu
        self.corpus = src.resolve().parent.name if src else "generated"  # Its name in the tables.
        self.src = src.resolve() if src else _generate(folder / "src.txt", 25_000)
        self.tgt = tgt.resolve() if tgt else _generate(folder / "tgt.txt", 35_000)
        for side, path in (("src", self.src), ("tgt", self.tgt)):
            counts = Counter(path.read_text(encoding="utf-8").split()).most_common()
            lines = "".join(f"{word}\t{count}\n" for word, count in counts)
            (folder / f"vocab.{side}").write_text(lines, encoding="utf-8")
        self._numbers = itertools.count()

    def config(self, model: str, **keys: Any) -> Path:
        """A config in a new folder of its own, where its run will save as `model`."""
        folder = self.folder / f"run-{next(self._numbers)}"
        folder.mkdir()
        config = {
            "data": {"corpus": {"path_src": str(self.src), "path_tgt": str(self.tgt), "weight": 1}},
            "src_vocab": str(self.folder / "vocab.src"),
            "tgt_vocab": str(self.folder / "vocab.tgt"),
            "save_model": str(folder / "model"),
            "keep_checkpoint": 0,
            "seed": 1,
            "num_workers": 0,
            "bucket_size": 10_000,
            **({"gpu_ranks": [0]} if self.gpu else {}),
            **MODELS[model],
            **keys,
        }
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        return folder / "config.yaml"


def _generate(path: Path, words: int) -> Path:
    """Zipf's words in sentences of natural lengths, the same lengths on both sides."""
    lengths, draw = random.Random(0), random.Random(words)
    weights = list(itertools.accumulate(1 / rank for rank in range(1, words + 1)))
    sentences = (
        draw.choices(range(words), cum_weights=weights, k=round(lengths.triangular(2, 50, 16)))
        for _ in range(10_000)
    )
    path.write_text("".join(" ".join(f"w{word}" for word in words) + "\n" for words in sentences))
    return path
