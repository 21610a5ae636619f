"""The kinds of thing that are measured, their statistics, and one step's values of them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from numpy import ndarray

PARAMETER_KINDS = ("grad", "applied_grad", "update", "weight")
# The kind under which the statistics of each source of sentences are filed.
STATE_KINDS = {"batch": "state", "probe": "probe"}
_STATES = tuple(STATE_KINDS.values())
KINDS = (*PARAMETER_KINDS, *_STATES)

# What `Run.scalars` gives unless it is asked for one level by name.
DEFAULT_LEVELS = ("group", "parameter", "slice", "state")
LEVELS = (*DEFAULT_LEVELS, "layer")


class Statistic(NamedTuple):
    name: str
    kinds: tuple[str, ...] = KINDS
    is_curve: bool = False  # In TensorBoard, where all of them would bury the dashboard.


STATISTICS = (
    Statistic("norm", PARAMETER_KINDS, is_curve=True),
    Statistic("rms", _STATES, is_curve=True),
    Statistic("mean"),
    Statistic("std"),
    Statistic("min"),
    Statistic("max"),
    Statistic("zero_fraction"),
    Statistic("nonfinite"),
    Statistic("cosine_prev", ("grad",), is_curve=True),
    Statistic("ratio", ("update",), is_curve=True),
    Statistic("cosine_grad", ("update",), is_curve=True),
    Statistic("saturated_low", _STATES, is_curve=True),
    Statistic("saturated_high", _STATES, is_curve=True),
    Statistic("entropy", _STATES, is_curve=True),
)
COLUMNS = {kind: tuple(s.name for s in STATISTICS if kind in s.kinds) for kind in KINDS}


class Histograms(NamedTuple):
    """Several, end to end. Each is as `numpy.histogram` defines it, over the finite values."""

    names: tuple[str, ...]
    sizes: ndarray  # The edges of each. It has one count less.
    edges: ndarray
    counts: ndarray
    totals: ndarray  # For each: the number of its values, their sum and their sum of squares.


@dataclass
class Measurement:
    """One kind at one step. Each statistic has a value per row, which is NaN where it has none."""

    rows: tuple[tuple[str, str], ...] = ()  # The level and name of each thing measured.
    stats: dict[str, ndarray] = field(default_factory=dict)
    histograms: Histograms | None = None

    def values(self, stat: str, level: str) -> dict[str, float]:
        """The names on one level that have this statistic."""
        column = self.stats[stat].tolist() if stat in self.stats else []
        pairs = zip(self.rows, column, strict=False)
        return {name: value for (own, name), value in pairs if own == level and value == value}
