"""What the rules are told: the facts of each step, and the events between steps."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from ..datatypes.measurements import Kind, Measurement
from ..datatypes.rows import StepRow
from ..datatypes.states import Origin
from ..errors import CannotRun, DoesNotApply
from ..util.messages import describe_error
from .evidence import Evidence

T = TypeVar("T")


@dataclass
class StepFacts:
    """One step of training, or one traced checkpoint."""

    row: StepRow
    gradient_norms: Mapping[str, float]
    # Whatever the quantities yielded at this step, and the evidence of a replay if there was one.
    observations: Sequence[object] = ()

    def get(self, wanted: type[T]) -> T | None:
        for observation in self.observations:
            if isinstance(observation, wanted):
                return observation
        return None

    def values(self, kind: Kind, stat: str, level: str) -> dict[str, float] | None:
        """One statistic by name, or None if this step did not sample that kind."""
        for observation in self.observations:
            if isinstance(observation, Measurement) and observation.kind.name == kind.name:
                return observation.values(stat, level) if observation.rows else None
        return None


class AttentionPeak(NamedTuple):
    """The source token of one sentence that gets the most attention, and its share of it."""

    share: float
    token: str


class AttentionPeaks(NamedTuple):
    """The peaks of the sampled sentences whose attention is spread the most, lowest first."""

    peaks: Sequence[AttentionPeak]


class AttentionSpread(NamedTuple):
    """For each attention layer, the entropy that it would have with equal weights on all keys."""

    widest_entropies: Mapping[str, float]


class DeadUnits(NamedTuple):
    """For each layer, the share of its units that were always zero, and the number of tokens."""

    layers: Mapping[str, tuple[float, int]]


class Missing(NamedTuple):
    """A fact that its source could not supply, with a clause that says why."""

    fact: object
    reason: str
    applies: bool = True  # If not, this kind of run has no such fact, and lacks nothing.

    @classmethod
    def because(cls, fact: object, error: Exception) -> "Missing":
        reason = str(error) if isinstance(error, CannotRun) else describe_error(error)
        return cls(fact, reason, not isinstance(error, DoesNotApply))


class OnLaterTargets(NamedTuple):
    """The share of a prediction's gradient that reaches later target tokens. It should be 0."""

    share: float


class OnOtherRows(NamedTuple):
    """The share of one row's gradient that reaches the other rows' inputs. It should be 0."""

    share: float


class OnSourceOrder(NamedTuple):
    """The change when two source tokens swap places, over that when one replaces the other."""

    ratio: float
    has_positions: bool  # Some part of the model is named after them.


class UpdateMargin(NamedTuple):
    """How many times larger a step's update could have been, and still lowered its batch's loss."""

    factor: float  # 0 if even a small part of it raised the loss.


class UnclearedGradient(NamedTuple):
    """This parameter still had the last step's gradient when the next backward pass began."""

    parameter: str


class InEvalMode(NamedTuple):
    """Modules with dropout that are in eval mode at this step, and were not before."""

    modules: Sequence[str]


class UnequalWeights(NamedTuple):
    """The parameter whose norm differs the most between the ranks, and its norm on each."""

    parameter: str
    norms: Sequence[float]


class UnknownWords(NamedTuple):
    """What the text and the vocabulary of one side look like, where they do not fit."""

    examples: Sequence[str]  # Tokens of the file that the vocabulary lacks, the commonest first.
    text: Sequence[str]  # All the tokens of the lines that were looked at.
    vocabulary: Sequence[str]


class TokenCounts(NamedTuple):
    """The tokens of one corpus in a step's batches. Each mapping is by side: "src" and "tgt"."""

    corpus: str | None
    tokens: Mapping[str, int]
    unknown: Mapping[str, int]
    lines: int
    copies: int  # The lines whose target is their source.
    look_up: Callable[[str], UnknownWords]  # For one side. It reads the file, and so is slow.


class TokenReport(NamedTuple):
    """The counts of each corpus that a step trained on."""

    corpora: Sequence[TokenCounts]


class SourceGain(NamedTuple):
    """How much higher one line's loss per token is with another line's source."""

    origin: Origin
    gain: float


class SourceGains(NamedTuple):
    """The gains of one micro-batch of this step."""

    lines: Sequence[SourceGain]


class ControlGains(NamedTuple):
    """The gains, now, of an earlier micro-batch on which the model did use its source."""

    lines: Sequence[SourceGain]


# Events


@dataclass(frozen=True)
class Fault:
    """What is not finite at a step. With no bad value and a finite loss, it is no fault."""

    bad_values: Mapping[str, int] = field(default_factory=dict)  # Their count, by parameter.
    # A loss scaler causes bad values on purpose, to find its scale, and skips the step itself.
    is_overflow: bool = False
    loss_is_bad: bool = False  # No loss scale can cause that.
    edits: Sequence[str] = ()  # The suspects, if the gradients were finite before the edits.


class Action(enum.Enum):
    """What the guard does with a step."""

    UPDATE = enum.auto()
    SKIP = enum.auto()
    STOP = enum.auto()


class Alarm(enum.Enum):
    """Why a step with a fault deserves a finding."""

    NEW_FAULT = enum.auto()
    TOO_MANY_SKIPS = enum.auto()
    SCALE_COLLAPSED = enum.auto()


class NonFiniteStep(NamedTuple):
    """The guard has met a fault that the user should hear of."""

    row: StepRow
    fault: Fault
    action: Action
    alarm: Alarm
    skips: int  # In a row, with this step.
    evidence: Evidence | None  # None if the step has no micro-batch that can be run again.


class DroppedBatches(NamedTuple):
    """The trainer ran out of memory, and went on without some of a step's batches."""

    dropped: int
    total: int
    reached_backward: bool
    made_update: bool


class UntrainedParameters(NamedTuple):
    """Trainable parameters that no optimizer moves."""

    containers: Sequence[str]  # Plain lists or dicts that hide layers from torch.
    names: Sequence[str]  # Parameters that torch knows of, and the optimizer does not.


class Validation(NamedTuple):
    """The scores on held-out data after a step."""

    metrics: Mapping[str, float]


class EndOfRun:
    """The launch is over."""
