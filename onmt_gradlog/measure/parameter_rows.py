"""From a summary of each parameter to the rows of a table: groups, layers, parameters and gates."""

from collections.abc import Collection, Mapping, Sequence
from itertools import chain

import numpy as np
from numpy import ndarray

from ..datatypes.measurements import Kind, Measurement
from . import histogram
from .summaries import STATS, Summaries, starts_of

Members = Mapping[str, Sequence[str]]  # The parameters of each group or layer, or a weight's gates.

_GROW_WITH_THE_VALUES = ("norm", "mean", "std", "min", "max")


class ParameterRows:
    """The rows that one list of parameters gives. Build it once, and use it at every step.

    The groups come first, then the layers, and then the selected parameters. Every method takes
    arrays with one value for each of `names`, and returns one value for each of `rows`.
    """

    def __init__(
        self,
        names: Sequence[str],
        groups: Members,
        layers: Members,
        gates: Members,
        selected: Collection[str],
    ) -> None:
        self.names = tuple(names)
        index_of = {name: index for index, name in enumerate(names)}
        in_groups, in_layers = _indices(groups, index_of), _indices(layers, index_of)
        singles = {name: [index_of[name]] for name in names if name in selected}
        levels = {"group": in_groups, "layer": in_layers, "parameter": singles}
        self.rows = tuple((level, name) for level, members in levels.items() for name in members)

        # Where each level's rows lie in the table.
        self._layer_rows = slice(len(in_groups), len(in_groups) + len(in_layers))
        self._parameter_rows = slice(self._layer_rows.stop, len(self.rows))
        # Every row's members end to end, so that one `reduceat` serves all the rows.
        members = [indices for level in levels.values() for indices in level.values()]
        self._members = np.array(list(chain(*members)), dtype=int)
        self._first_members = starts_of([len(indices) for indices in members])

        self._groups = [_as_index(indices) for indices in in_groups.values()]
        self._singles = _as_index([index_of[name] for name in singles])
        self._histogram_names = (*in_groups, *singles)

        gated = {name: gates[name] for name in singles if name in gates}
        # For each parameter, into how many gates `summarize` should cut it, or 0.
        self.parts = tuple(len(gated.get(name, ())) for name in names)
        self._gate_rows = tuple(
            ("slice", f"{name}.{gate}") for name in gated for gate in gated[name]
        )

    def norms(self, per_parameter: ndarray) -> ndarray:
        return np.hypot.reduceat(per_parameter[self._members], self._first_members)

    def sums(self, per_parameter: ndarray) -> ndarray:
        return np.add.reduceat(per_parameter[self._members], self._first_members)

    def ratios(self, changes: ndarray, weights: ndarray, is_trained: ndarray) -> ndarray:
        """Each row's change over its trained weights, from the norms of the parameters.

        Frozen weights would hide the size of an update, as under LoRA. They count only in a row
        that has no others, whose ratio is then 0. Weights that are all 0 give no ratio.
        """
        below = self.norms(weights)
        if not is_trained.all():
            has_trained = self.sums(is_trained.astype(int)) > 0
            below = np.where(has_trained, self.norms(np.where(is_trained, weights, 0)), below)
        return self.norms(changes) / np.where(below, below, np.nan)

    def cosines(self, products: ndarray, left_norms: ndarray, right_norms: ndarray) -> ndarray:
        lengths = self.norms(left_norms) * self.norms(right_norms)
        total = self.sums(products)
        is_defined = (lengths > 0) & np.isfinite(total)
        return (total / np.where(is_defined, lengths, np.nan)).clip(-1, 1)

    def measurement(self, kind: Kind, summaries: Summaries, statistics: bool) -> Measurement:
        """With histograms if `summaries` has their counts, and gates if it has their norms."""
        result = Measurement(kind)
        if statistics:
            result.rows, result.stats = self._table(summaries)
        if summaries.bins is not None:
            result.histograms = histogram.histograms(
                self._histogram_names, summaries, self._groups, self._singles
            )
        return result

    def scaled(self, kind: Kind, found: Measurement, factor: float) -> Measurement:
        """`found` without its gates, after every value is multiplied by a positive factor."""
        result = Measurement(kind, histograms=found.histograms)
        if found.rows:
            result.rows = self.rows
            for stat in STATS:
                column = found.stats[stat][: len(self.rows)]
                result.stats[stat] = column * factor if stat in _GROW_WITH_THE_VALUES else column
        if found.histograms and factor != 1:
            result.histograms = found.histograms.scaled(factor)
        return result

    def _table(
        self, summaries: Summaries
    ) -> tuple[tuple[tuple[str, str], ...], dict[str, ndarray]]:
        """A parameter has every statistic. Other rows have a norm, and layers `nonfinite` too."""
        rows = self.rows if summaries.part_norms is None else self.rows + self._gate_rows
        of_parameters = summaries.stats()
        table = np.full((len(STATS), len(rows)), np.nan)
        table[:, self._parameter_rows] = of_parameters[:, self._singles]
        columns = dict(zip(STATS, table, strict=True))

        groups_and_layers, norms = slice(self._layer_rows.stop), summaries.norms
        columns["norm"][groups_and_layers] = self.norms(norms.values)[groups_and_layers]
        columns["nonfinite"][self._layer_rows] = self.sums(norms.nonfinite)[self._layer_rows]
        if summaries.part_norms is not None:
            columns["norm"][len(self.rows) :] = summaries.part_norms
        return rows, columns


def _indices(members: Members, index_of: Mapping[str, int]) -> dict[str, list[int]]:
    """Without the parameters that are absent, and without any group or layer that has no other."""
    found = {
        name: [index_of[member] for member in names if member in index_of]
        for name, names in members.items()
    }
    return {name: indices for name, indices in found.items() if indices}


def _as_index(indices: list[int]) -> histogram.Places:
    """A slice where the indices follow each other, since a slice copies nothing."""
    first = indices[0] if indices else 0
    if indices == list(range(first, first + len(indices))):
        return slice(first, first + len(indices))
    return np.array(indices)
