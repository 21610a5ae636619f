"""What `check` and `fix` ask of the framework that a config is written for."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from tempfile import TemporaryDirectory
from typing import Protocol, cast

from ..store.reader import Run, open_run
from ..util.text import parse_yaml, read_config


class Framework(Protocol):
    """An adapter's module `config_commands`. Each `argv` is that of its training command."""

    MODEL_KEY: str  # The dotted key of the name that checkpoints are saved under.
    STEPS_SECTION: str  # What comes before the keys `train_steps` and `valid_steps`.

    def check(self, argv: Sequence[str], folder: str, scratch: str) -> None: ...

    def train(self, argv: Sequence[str]) -> None: ...

    def build_vocabulary(self, argv: Sequence[str], folder: str) -> None:
        """Writes the files `src` and `tgt` there."""


def framework_of(config: str) -> Framework:
    content = parse_yaml(read_config(config), config)
    # OpenNMT-py has neither of these keys.
    is_for_eole = isinstance(content, dict) and not content.keys().isdisjoint({"model", "training"})
    package = "eole" if is_for_eole else "opennmt"
    return cast(Framework, import_module(f"..{package}.config_commands", __package__))


@contextmanager
def checked(config: str, flags: Sequence[str] = (), output: str | None = None) -> Iterator[Run]:
    """The record of a config's checks. Without `output`, it lasts as long as the block."""
    with TemporaryDirectory() as scratch:
        folder = output or f"{scratch}/run"
        framework_of(config).check(["-config", config, *flags], folder, scratch)
        yield open_run(folder)
