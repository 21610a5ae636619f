"""The rows of a run's tables. Their fields are the columns."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..util.messages import printable


@dataclass
class StepRow:
    """One row of `Run.steps()`. The adapter fills what it knows, and the recorder the rest."""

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


class FlowRow(NamedTuple):
    """The decoder's gradient at one distance from the last word."""

    layer: int
    signal: str
    lag: int
    norm: float
    sentences: int


class EncoderFlowRow(NamedTuple):
    """The encoder's gradient at one distance from the last token that a layer reads."""

    layer: int
    direction: str
    signal: str
    lag: int
    norm: float
    sentences: int


FLOW_ROWS: dict[str, type[FlowRow] | type[EncoderFlowRow]] = {
    "decoder": FlowRow,
    "encoder": EncoderFlowRow,
}


class Share(NamedTuple):
    """One training line's part of a step's gradient."""

    corpus: str | None
    line: int | None
    share: float


@dataclass(frozen=True)
class Finding:
    """Something that looks wrong in a run, with its evidence and what to try."""

    rule: str
    step: int
    name: str
    message: str
    # Not compared, since a NaN share would make equal findings differ.
    lines: list[Share] = field(default_factory=list, compare=False)
    # The cause in one sentence, for the run's verdict. Folders before format 3 have none.
    summary: str = field(default="", compare=False, repr=False)

    def printable(self) -> str:
        return printable(str(self))

    def __str__(self) -> str:
        return f"{self.rule} at step {self.step} ({self.name}): {self.message}"
