"""What a trainer says of itself, for the run folder and for the wording of findings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class Terms:
    """The words that this trainer's users know. The defaults are OpenNMT-py's and Eole's."""

    row: str = "line"  # What one row of a batch is called.
    # The names of its options. An empty one means that it has no such option.
    learning_rate: str = "learning_rate"
    clipping: str = "max_grad_norm"
    warm_up: str = "warmup_steps"
    schedule: tuple[str, ...] = ("learning_rate_decay", "start_decay_steps", "decay_steps")
    # Whether `onmt-gradlog score` and `trace` can open its checkpoints, and probes work.
    translates: bool = True


class CorpusFiles(NamedTuple):
    """The files of one training corpus, as the config names them."""

    src: str
    tgt: str | None

    def __str__(self) -> str:
        return f"{self.src} and {self.tgt}" if self.tgt else self.src


@dataclass(frozen=True)
class TrainerInfo:
    """The command and the framework that write a launch, and the options in force."""

    command: str
    framework: str
    versions: Mapping[str, str]
    config: Mapping[str, object]  # By dotted name, such as `data.corpus_1.path_src`.
    terms: Terms = field(default_factory=Terms)

    @property
    def corpora(self) -> dict[str, CorpusFiles]:
        return corpus_files(self.config)


def corpus_files(config: Mapping[str, object]) -> dict[str, CorpusFiles]:
    """The training corpora by name."""
    found = {}
    for key, path in config.items():
        if key.startswith("data.") and key.endswith(".path_src") and path:
            name = key.removeprefix("data.").removesuffix(".path_src")
            if name != "valid":
                target = config.get(f"data.{name}.path_tgt")
                found[name] = CorpusFiles(str(path), str(target) if target else None)
    return found
