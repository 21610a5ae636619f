"""Statistics and histograms of parameter-shaped tensors, per parameter and per group."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from ..records.rows import Measurement, Scalars
from .histogram import count_bins, to_histogram
from .statistics import Summary, norms, summarize, total_norm

Groups = Mapping[str, Sequence[str]]
# An extra statistic for each (level, name) that has one.
Extra = dict[tuple[str, str], float]


@dataclass(frozen=True)
class Reading:
    """One look at one kind. Parameters that are not `selected` count only in their groups."""

    summaries: dict[str, Summary]
    bins: dict[str, np.ndarray] = field(default_factory=dict)
    factor: float = 1.0

    @classmethod
    def of(
        cls, tensors: Mapping[str, Tensor], selected: Collection[str], histograms: bool
    ) -> "Reading":
        if histograms:
            return cls(summarize(tensors), count_bins(tensors))
        summaries = summarize({name: t for name, t in tensors.items() if name in selected})
        others = norms({name: t for name, t in tensors.items() if name not in selected})
        for name, norm in others.items():
            summaries[name] = Summary(norm=norm.value, nonfinite=norm.nonfinite)
        return cls({name: summaries[name] for name in tensors})

    def scaled(self, factor: float) -> "Reading":
        summaries = {name: summary.scaled(factor) for name, summary in self.summaries.items()}
        return replace(self, summaries=summaries, factor=factor)

    def norms(self) -> dict[str, float]:
        return {name: summary.norm for name, summary in self.summaries.items()}

    def measurement(
        self,
        groups: Groups,
        selected: Collection[str],
        extras: Mapping[str, Extra] | None,
    ) -> Measurement:
        """Histograms if bins were counted, and statistics unless `extras` is None."""
        result = Measurement()
        for (level, name), members in _members(groups, self.summaries).items():
            if level == "parameter" and name not in selected:
                continue
            parts = [self.summaries[member] for member in members]
            if extras is not None:
                whole = {"norm": total_norm(part.norm for part in parts)}
                stats = whole if level == "group" else parts[0].stats()
                stats |= {k: v[level, name] for k, v in extras.items() if (level, name) in v}
                result.scalars.append(Scalars(level, name, stats))
            if self.bins:
                bins = np.sum([self.bins[member] for member in members], axis=0)
                result.histograms[name] = to_histogram(bins, sum(parts[1:], parts[0]), self.factor)
        return result


def ratios(groups: Groups, top: Mapping[str, float], bottom: Mapping[str, float]) -> Extra:
    """Norm over norm, left out where the lower one is 0."""
    result = {}
    for key, members in _members(groups, top).items():
        if below := total_norm(bottom[member] for member in members):
            result[key] = total_norm(top[member] for member in members) / below
    return result


def cosines(
    groups: Groups,
    products: Mapping[str, float],
    left: Mapping[str, float],
    right: Mapping[str, float],
) -> Extra:
    """Cosines from inner products and norms; a tensor that is absent counts as zero."""
    result = {}
    for key, members in _members(groups, {**left, **right}).items():
        lengths = math.prod(total_norm(side.get(m, 0.0) for m in members) for side in (left, right))
        product = sum(products.get(member, 0.0) for member in members)
        if lengths and math.isfinite(product):
            result[key] = max(-1.0, min(1.0, product / lengths))
    return result


def gate_norms(
    gradients: Mapping[str, Tensor], gates: Mapping[str, Sequence[str]]
) -> list[Scalars]:
    """The norm of each gate's rows in the gradients of recurrent weights."""
    slices = {
        f"{name}.{gate}": rows
        for name, names in gates.items()
        if name in gradients
        for gate, rows in zip(names, gradients[name].chunk(len(names)), strict=True)
    }
    return [Scalars("slice", name, {"norm": norm.value}) for name, norm in norms(slices).items()]


def _members(groups: Groups, present: Collection[str]) -> dict[tuple[str, str], list[str]]:
    found = {
        ("group", group): [m for m in names if m in present] for group, names in groups.items()
    }
    found |= {("parameter", name): [name] for name in present}
    return {key: members for key, members in found.items() if members}
