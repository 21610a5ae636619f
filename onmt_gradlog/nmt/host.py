"""A framework's trainer, as the core sees it.

OpenNMT-py and Eole wrap torch's optimizer alike: `optim` has `training_step`, `learning_rate()`,
`backward(loss)`, `_optimizer`, `_scaler`, and a `step()` that unscales, clips and updates.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import nn

from ..analysis.adapter_protocol import Adapter, Batch
from ..capture.parameters import Prefixes
from ..datatypes.states import Origin
from ..store.launches import Source
from ..util.ranks import Ranks

TENSOR_PARALLEL = (
    "parallel_mode: tensor_parallel cannot be recorded, since each rank holds only a part of each "
    "gradient; use data_parallel, or switch gradlog off"
)


class Saver(Protocol):
    """`own` has `save(step, moving_average)`, `keep_checkpoint` and `last_saved_step`."""

    own: Any

    def path(self, step: int) -> Path: ...

    def renamed(self, suffix: str) -> AbstractContextManager[None]:
        """Inside, checkpoints go by another name."""

    def all_or_nothing(self, step: int) -> AbstractContextManager[None]:
        """If the block fails, nothing of that step's checkpoint is left."""


@dataclass
class Host:
    source: Source
    model: nn.Module
    groups: Prefixes
    optim: Any
    ranks: Ranks
    adapter: Callable[[], Adapter]
    # A batch as the model was called with it: its arguments, its keywords and the chunk's number.
    batch: Callable[[Any, tuple[Any, ...], dict[str, Any], int], Batch]
    origins: Callable[[Any], Sequence[Origin] | None]
    tokens: Callable[[Any], int]  # From the framework's statistics of a batch.
    default_folder: str
    saver: Saver | None = None
    resumed_from: Path | None = None
    tensorboard_dir: str | None = None
    rank_divisor: int = 1  # What the all-reduce divides by.
    never_used: Sequence[str] = ()
    sees_states: bool = True  # Hooks do not reach into a compiled model.
    gaps: Sequence[str] = ()  # What cannot be recorded here, in words for the log.


def true_line(number: int, stride: int) -> int:
    """From 1. Readers take `stride` lines in turn, but number them as if they took one."""
    return (
        number // stride**2 * stride**2 + number % stride * stride + number // stride % stride + 1
    )
