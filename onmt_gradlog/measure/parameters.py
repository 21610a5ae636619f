"""From a summary per parameter to the rows of a table: groups, layers and chosen parameters."""

import functools
from collections.abc import Collection, Mapping, Sequence
from itertools import chain

import numpy as np
from numpy import ndarray
from torch import Tensor

from ..records.statistics import Measurement
from .histogram import histograms
from .statistics import norms_of_parts
from .summaries import STATS, Summaries, starts_of

Sets = Mapping[str, Sequence[str]]


class Outline:
    """The rows that one list of parameters gives. Build it once, and use it at every step."""

    def __init__(
        self, names: Sequence[str], groups: Sets, layers: Sets, selected: Collection[str]
    ) -> None:
        self.names = tuple(names)
        places = {name: place for place, name in enumerate(names)}
        singles = {name: [name] for name in names if name in selected}
        members = {
            (level, name): present
            for level, sets in (("group", groups), ("layer", layers), ("parameter", singles))
            for name, own in sets.items()
            if (present := [places[member] for member in own if member in places])
        }
        self.rows = tuple(members)
        self._members = np.array(list(chain(*members.values())), dtype=int)
        self._starts = starts_of([len(own) for own in members.values()])
        self._groups = [_as_index(own) for (level, _), own in members.items() if level == "group"]
        self._singles = _as_index([places[name] for name in singles])
        self._sets = len(self.rows) - len(singles)
        self._blank = np.full((len(STATS), len(self.rows)), np.nan)

    def norms(self, per_parameter: ndarray) -> ndarray:
        return np.hypot.reduceat(per_parameter[self._members], self._starts)

    def ratios(self, top: ndarray, bottom: ndarray) -> ndarray:
        """Norm over norm, left out where the lower one is 0."""
        below = self.norms(bottom)
        return self.norms(top) / np.where(below, below, np.nan)

    def cosines(self, products: ndarray, left: ndarray, right: ndarray) -> ndarray:
        """From inner products and the norms of both sides."""
        lengths = self.norms(left) * self.norms(right)
        total = self._sums(products)
        return (total / np.where((lengths > 0) & np.isfinite(total), lengths, np.nan)).clip(-1, 1)

    def measurement(
        self, summaries: Summaries, statistics: bool, factor: float = 1.0
    ) -> Measurement:
        """With histograms if `summaries` has their counts. A group gets a norm alone.

        `factor` multiplies all the values.
        """
        summaries = summaries if factor == 1 else summaries.scaled(factor)
        result, groups, sets = Measurement(), len(self._groups), self._sets
        if statistics:
            stats, columns = summaries.stats(), self._blank.copy()
            columns[:, sets:] = stats[:, self._singles]
            columns[0, :sets] = self.norms(np.fmax(stats[0], 0))[:sets]
            columns[-1, groups:sets] = self._sums(stats[-1])[groups:sets]
            result.rows, result.stats = self.rows, dict(zip(STATS, columns, strict=True))
        if summaries.bins is not None:
            wholes = [summaries.take(own).joined(np.zeros(1, int)) for own in self._groups]
            found = histograms(Summaries.stacked(wholes), factor) if wholes else []
            found += histograms(summaries.take(self._singles), factor)
            names = (name for level, name in self.rows if level != "layer")
            result.histograms = dict(zip(names, found, strict=True))
        return result

    def _sums(self, per_parameter: ndarray) -> ndarray:
        return np.add.reduceat(per_parameter[self._members], self._starts)


def _as_index(places: Sequence[int]) -> ndarray | slice:
    """A slice where it can be, since that copies nothing."""
    run = range(places[0], places[0] + len(places)) if places else range(0)
    return slice(run.start, run.stop) if list(run) == places else np.array(places)


def add_gate_norms(measurement: Measurement, gradients: Mapping[str, Tensor], gates: Sets) -> None:
    """The norm of each gate's rows in the gradients of recurrent weights."""
    names = [name for name in gates if name in gradients]
    if not names:
        return
    found = norms_of_parts(
        [gradients[name] for name in names], [len(gates[name]) for name in names]
    )
    columns = np.full((len(measurement.stats), len(measurement.rows) + len(found)), np.nan)
    columns[:, : -len(found)] = list(measurement.stats.values())
    measurement.stats = dict(zip(measurement.stats, columns, strict=True))
    measurement.stats["norm"][-len(found) :] = found
    measurement.rows += _slices(tuple((name, tuple(gates[name])) for name in names))


@functools.lru_cache(maxsize=4)
def _slices(gates: tuple[tuple[str, tuple[str, ...]], ...]) -> tuple[tuple[str, str], ...]:
    return tuple(("slice", f"{name}.{gate}") for name, own in gates for gate in own)
