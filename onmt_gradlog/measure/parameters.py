"""From a summary per parameter to the rows of a table: groups, layers and chosen parameters."""

from collections.abc import Collection, Mapping, Sequence
from itertools import chain

import numpy as np
from numpy import ndarray
from torch import Tensor

from ..records.statistics import Measurement
from .histogram import histograms
from .statistics import norms
from .summaries import Summaries, starts_of
from .values import dense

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
        self._groups = [own for (level, _), own in members.items() if level == "group"]
        self._singles = self._members[len(self._members) - len(singles) :]

    def norms(self, per_parameter: ndarray) -> ndarray:
        return np.hypot.reduceat(per_parameter[self._members], self._starts)

    def ratios(self, top: ndarray, bottom: ndarray) -> ndarray:
        """Norm over norm, left out where the lower one is 0."""
        below = self.norms(bottom)
        return self.norms(top) / np.where(below, below, np.nan)

    def cosines(self, products: ndarray, left: ndarray, right: ndarray) -> ndarray:
        """From inner products and the norms of both sides."""
        lengths = self.norms(left) * self.norms(right)
        total = np.add.reduceat(products[self._members], self._starts)
        return (total / np.where((lengths > 0) & np.isfinite(total), lengths, np.nan)).clip(-1, 1)

    def measurement(self, summaries: Summaries, statistics: bool) -> Measurement:
        """With histograms if `summaries` has their counts. A group gets a norm alone."""
        result, sets = Measurement(), len(self.rows) - len(self._singles)
        if statistics:
            stats = summaries.stats()
            columns = np.full((len(stats), len(self.rows)), np.nan)
            columns[:, sets:] = np.stack(list(stats.values()))[:, self._singles]
            result.rows, result.stats = self.rows, dict(zip(stats, columns, strict=True))
            result.stats["norm"][:sets] = self.norms(summaries.norms.values)[:sets]
            layers = slice(len(self._groups), sets)
            nonfinite = np.add.reduceat(stats["nonfinite"][self._members], self._starts)
            result.stats["nonfinite"][layers] = nonfinite[layers]
        if summaries.bins is not None:
            groups = [summaries.take(own).joined(np.zeros(1, int)) for own in self._groups]
            found = histograms(Summaries.stacked([*groups, summaries.take(self._singles)]))
            names = (name for level, name in self.rows if level != "layer")
            result.histograms = dict(zip(names, found, strict=True))
        return result


def add_gate_norms(measurement: Measurement, gradients: Mapping[str, Tensor], gates: Sets) -> None:
    """The norm of each gate's rows in the gradients of recurrent weights."""
    names = [name for name in gates if name in gradients]
    if not names:
        return
    wholes = zip(names, dense(gradients[name] for name in names), strict=True)
    found = norms([rows for name, whole in wholes for rows in whole.chunk(len(gates[name]))]).values
    measurement.rows += tuple(("slice", f"{n}.{gate}") for n in names for gate in gates[n])
    absent = np.full(len(found), np.nan)
    measurement.stats = {
        stat: np.concatenate([column, found if stat == "norm" else absent])
        for stat, column in measurement.stats.items()
    }
