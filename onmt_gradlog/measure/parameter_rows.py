"""From a summary per parameter to the rows of a table: groups, layers and chosen parameters."""

from collections.abc import Collection, Mapping, Sequence
from itertools import chain

import numpy as np
from numpy import ndarray

from ..datatypes.measurements import Measurement
from . import histogram
from .summaries import STATS, Summaries, starts_of

Sets = Mapping[str, Sequence[str]]


class Outline:
    """The rows that one list of parameters gives. Build it once, and use it at every step."""

    def __init__(
        self,
        names: Sequence[str],
        groups: Sets,
        layers: Sets,
        gates: Sets,
        selected: Collection[str],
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
        self._with_histograms = tuple(name for level, name in self.rows if level != "layer")
        gates = {name: gates[name] for name in singles if name in gates}
        self.parts = tuple(len(gates.get(name, ())) for name in names)  # For `summarize`.
        self._rows_and_gates = self.rows + tuple(
            ("slice", f"{name}.{gate}") for name, own in gates.items() for gate in own
        )
        self._blank = np.full((len(STATS), len(self._rows_and_gates)), np.nan)

    def norms(self, per_parameter: ndarray) -> ndarray:
        return np.hypot.reduceat(per_parameter[self._members], self._starts)

    def ratios(self, updates: ndarray, weights: ndarray, is_trained: ndarray) -> ndarray:
        """Each row's update over its trained weights, from the norms of the parameters.

        Frozen weights would hide the size of an update, as under LoRA. They count only in a row
        that has no others, whose ratio is then 0. Weights that are all 0 give no ratio.
        """
        has_trained = self._sums(is_trained.astype(int)) > 0
        below = np.where(has_trained, self.norms(weights * is_trained), self.norms(weights))
        return self.norms(updates) / np.where(below, below, np.nan)

    def cosines(self, products: ndarray, left: ndarray, right: ndarray) -> ndarray:
        """From inner products and the norms of both sides."""
        lengths = self.norms(left) * self.norms(right)
        total = self._sums(products)
        return (total / np.where((lengths > 0) & np.isfinite(total), lengths, np.nan)).clip(-1, 1)

    def measurement(self, summaries: Summaries, statistics: bool) -> Measurement:
        """With histograms if `summaries` has their counts, and gates if it has `parts`' norms.

        A group or a gate gets a norm alone.
        """
        result, groups, sets = Measurement(), len(self._groups), self._sets
        if statistics:
            stats, columns, size = summaries.stats(), self._blank.copy(), len(self.rows)
            columns[:, sets:size] = stats[:, self._singles]
            columns[0, :sets] = self.norms(np.fmax(stats[0], 0))[:sets]
            columns[-1, groups:sets] = self._sums(stats[-1])[groups:sets]
            if summaries.part_norms is None:
                result.rows, columns = self.rows, columns[:, :size]
            else:
                result.rows, columns[0, size:] = self._rows_and_gates, summaries.part_norms
            result.stats = dict(zip(STATS, columns, strict=True))
        if summaries.bins is not None:
            result.histograms = histogram.histograms(
                self._with_histograms, summaries, self._groups, self._singles
            )
        return result

    def scaled(self, found: Measurement, factor: float) -> Measurement:
        """Without the gates, after every value is multiplied by a positive factor."""
        result = Measurement(histograms=found.histograms)
        if found.rows:
            columns = np.array([found.stats[stat] for stat in STATS])[:, : len(self.rows)]
            columns[: STATS.index("zero_fraction")] *= factor
            result.rows, result.stats = self.rows, dict(zip(STATS, columns, strict=True))
        if found.histograms and factor != 1:
            result.histograms = histogram.scaled(found.histograms, factor)
        return result

    def _sums(self, per_parameter: ndarray) -> ndarray:
        return np.add.reduceat(per_parameter[self._members], self._starts)


def _as_index(places: Sequence[int]) -> histogram.Places:
    """A slice where it can be, since that copies nothing."""
    run = range(places[0], places[0] + len(places)) if places else range(0)
    return slice(run.start, run.stop) if list(run) == places else np.array(places)
