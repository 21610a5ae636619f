"""What a quantity can hand over to be stored, besides a `Measurement` and the lines of a step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from .rows import EncoderFlowRow, FlowRow
from .states import Sentence

if TYPE_CHECKING:
    from torch import Tensor


class WholeTensors(NamedTuple):
    """One kind's tensors by parameter name. They are written at once, so they need no copy."""

    kind: str
    tensors: Mapping[str, Tensor]
    # The size of all the kinds together, since a step keeps all of its tensors or none.
    bytes_of_step: int


class SentenceStates(NamedTuple):
    """Some sentences with their states."""

    source: str  # "batch" or "probe".
    sentences: Sequence[Sentence]
    start: int = 0  # How many sentences this step and source already have.


class GradientFlow(NamedTuple):
    """The gradient flow by lag, for the encoder and the decoder."""

    rows_by_side: Mapping[str, Sequence[FlowRow | EncoderFlowRow]]
