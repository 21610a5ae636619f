"""The plain data that passes from measuring to storing, and back out of a run folder."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from numpy import ndarray
    from torch import Tensor

PARAMETER_KINDS = ("grad", "applied_grad", "update", "weight")
# The kind under which the statistics of each source of sentences are filed.
STATE_KINDS = {"batch": "state", "probe": "probe"}
KINDS = (*PARAMETER_KINDS, *STATE_KINDS.values())
LEVELS = ("group", "parameter", "slice", "state")

# In the order in which torch stacks them in a recurrent weight.
GATES = {"LSTM": ("gate_i", "gate_f", "gate_g", "gate_o"), "GRU": ("gate_r", "gate_z", "gate_n")}
SIGMOID_GATES = ("gate_i", "gate_f", "gate_o", "gate_r", "gate_z")
SATURATED_LOW, SATURATED_HIGH = 0.1, 0.9


@dataclass
class StepRow:
    """One row of `Run.steps()`. The seam fills what it knows, and the recorder the rest."""

    step: int
    micro_batches: int = 1
    site: str = "batch"
    loss: float = float("nan")
    tokens: int = 0
    normalization: float = 1.0
    learning_rate: float = float("nan")
    grad_norm: float = float("nan")
    clip_factor: float = 1.0
    loss_scale: float = 1.0
    skipped: bool = False


class Scalars(NamedTuple):
    """The statistics of one named thing."""

    level: str
    name: str
    stats: dict[str, float]


class Histogram(NamedTuple):
    """As `numpy.histogram` defines it, over the finite values; their sums are for TensorBoard."""

    edges: ndarray
    counts: ndarray
    total: float
    total_squares: float


class FlowRow(NamedTuple):
    layer: int
    signal: str
    lag: int
    norm: float
    sentences: int


@dataclass(frozen=True)
class Finding:
    """Something that looks wrong in a run, with its evidence and what to try."""

    rule: str
    step: int
    name: str
    message: str

    def __str__(self) -> str:
        return f"{self.rule} at step {self.step} ({self.name}): {self.message}"


@dataclass(eq=False)
class Sentence:
    """Tokens, and for each state a `(tokens, units)` tensor without padding."""

    src: list[str]
    tgt: list[str]
    line: int | None = None
    states: dict[str, Tensor] = field(default_factory=dict, repr=False)


@dataclass
class Measurement:
    """Everything measured about one kind at one step."""

    scalars: list[Scalars] = field(default_factory=list)
    histograms: dict[str, Histogram] = field(default_factory=dict)
