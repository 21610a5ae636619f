"""What a quantity is: the events of a step that it receives, and what it sees in them."""

# ruff: noqa: B027 (a quantity overrides only the events that it needs)
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from ..capture.clipping import ClipLedger
from ..datatypes.rows import Finding, StepRow
from ..datatypes.states import Origin, Sentence
from ..diagnose.evidence import Witness
from ..measure.summaries import Norms, Summaries
from ..store.writer import RunWriter
from .schedule import Due


@dataclass
class Passes:
    """What an adapter saw of the forward and backward passes that led to a step."""

    is_scaled: bool = False  # A loss scaler is at work.
    loss_is_bad: bool = False
    sentences: Callable[[], Sequence[Sentence]] = list
    origins: Callable[[], Sequence[Origin]] = list
    witness: Witness | None = None


@dataclass
class Sample:
    """What the quantities see of a step, and what they leave for its end."""

    row: StepRow
    due: Due
    next_due: Due
    passes: Passes
    gradients: dict[str, Tensor]  # Free of loss scaling. They change as the step goes on.
    norms: Norms  # Of `grad`.
    summaries: Summaries | None  # The same read of `grad`, in full, if that was wanted.
    is_healthy: bool = False  # Finite, and applied. Known from `before_update` on.
    ledger: ClipLedger | None = None  # Is told of each clipping.
    overview: dict[str, float] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)


class Quantity(ABC):
    """Something recorded. It receives these events, in this order, of each step where it is due.

    A failure in one costs that quantity its sample, and nothing else.
    """

    name: str  # For messages.

    @abstractmethod
    def is_due(self, sample: Sample) -> bool:
        """Whether it wants the events of this step."""

    def on_gradients(self, sample: Sample, writer: RunWriter) -> None:
        """Before edits and clipping. This is the only event of a step that stops the run."""

    def before_update(self, sample: Sample, writer: RunWriter) -> None:
        """The weights have not moved yet."""

    def on_applied(self, sample: Sample, writer: RunWriter) -> None:
        """The gradients are as the optimizer will consume them. Not in a skipped step."""

    def after_update(self, sample: Sample, writer: RunWriter) -> None:
        """The weights have moved, unless the step was skipped."""
