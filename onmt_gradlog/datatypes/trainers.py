"""What a trainer says of itself, for the run folder and for the wording of findings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from .findings import Cure


@dataclass(frozen=True)
class Terms:
    """The words that this trainer's users know. The rules name an option only through these."""

    row: str = "line"  # What one row of a batch is called.
    # The names of its options. An empty one means that no such option is in force.
    learning_rate: str = "learning_rate"
    clipping: str = "max_grad_norm"
    warm_up: str = ""
    schedule: tuple[str, ...] = ()
    optimizer: str = "optim"
    dropout: str = "dropout"
    initialization: str = ""
    vocabulary: str = ""  # This and the next have a place for the side.
    vocabulary_size: str = ""
    has_relative_positions: bool = False
    # Whether `onmt-gradlog score` and `trace` can open its checkpoints, and probes work.
    translates: bool = False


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
    cures: Mapping[str, Cure] = field(default_factory=dict)  # By rule, where it knows a better one.
    never_used: Sequence[str] = ()  # Globs of the parameters that it builds and leaves idle.
    # Where an option stands in its config file, if that is not at the top level under that name.
    places: Mapping[str, str] = field(default_factory=dict)
    # The options that draw each starting weight by the size of its layer.
    scaled_weights: Mapping[str, object] = field(default_factory=dict)
    config_file: str = ""

    def value(self, option: str) -> object:
        """An option may go by the last part of its name, so that Eole's nested ones count too."""
        return self.config.get(option, self._by_last_part.get(option.removeprefix("training.")))

    def key(self, option: str) -> str:
        """The dotted key by which a config sets this option."""
        return self.places.get(option, option)

    @property
    def is_transformer(self) -> bool:
        return "transformer" in str(self.value("decoder_type"))

    @cached_property
    def _by_last_part(self) -> dict[str, object]:
        return {key.rpartition(".")[2]: value for key, value in self.config.items()}

    @property
    def corpora(self) -> dict[str, CorpusFiles]:
        return corpus_files(self.config)


def corpus_files(
    config: Mapping[str, object], with_validation: bool = False
) -> dict[str, CorpusFiles]:
    """The training corpora by name."""
    found = {}
    for key, path in config.items():
        if key.startswith("data.") and key.endswith(".path_src") and path:
            name = key.removeprefix("data.").removesuffix(".path_src")
            if name != "valid" or with_validation:
                target = config.get(f"data.{name}.path_tgt")
                found[name] = CorpusFiles(str(path), str(target) if target else None)
    return found
