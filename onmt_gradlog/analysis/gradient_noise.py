"""What the gradients of single lines say together: their noise, and how corpora agree."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import combinations, combinations_with_replacement
from typing import NamedTuple

import torch
from torch import Tensor

from ..measure.statistics import dots
from ..util.ranks import Ranks


class NoiseResults(NamedTuple):
    """Its fields are also the keys in `frame.attrs`."""

    noise_scale: float
    corpus_cosines: dict[tuple[str, str], float]


class GradientNoise:
    """Keeps one summed gradient for each corpus, and the sum of the lines' squared norms."""

    def __init__(self) -> None:
        self._sums: dict[str, list[Tensor]] = {}
        self._lines: Counter[str] = Counter()
        self._squared_norms = 0.0

    def add(self, corpus: str, gradient: list[Tensor], norm: float) -> None:
        if corpus not in self._sums:
            self._sums[corpus] = [torch.zeros_like(part) for part in gradient]
        torch._foreach_add_(self._sums[corpus], gradient)
        self._lines[corpus] += 1
        self._squared_norms += norm * norm

    def results(self, ranks: Ranks, corpora: Sequence[str]) -> NoiseResults:
        lines: Counter[str] = sum(ranks.gather(self._lines), Counter())
        squared_norms = sum(ranks.gather(self._squared_norms))
        sums = self._sums_of_all(ranks, [name for name in corpora if lines[name]])
        products = {
            (first, second): float(dots(sums[first], sums[second]).sum())
            for first, second in combinations_with_replacement(sums, 2)
        }
        cosines = {}
        for first, second in combinations(sums, 2):
            lengths = math.sqrt(products[first, first] * products[second, second])
            cosines[first, second] = products[first, second] / lengths if lengths else math.nan
        # The square of the whole sum: each product of two different corpora occurs twice in it.
        squared_sum = sum(p if a == b else 2 * p for (a, b), p in products.items())
        return NoiseResults(_noise_scale(lines.total(), squared_norms, squared_sum), cosines)

    def _sums_of_all(self, ranks: Ranks, corpora: Sequence[str]) -> dict[str, list[Tensor]]:
        """A rank that had no line of a corpus adds zeros."""
        known_shapes = [part.shape for part in next(iter(self._sums.values()), ())]
        shapes = max(ranks.gather(known_shapes), key=len)
        sums = {}
        for name in corpora:
            of_this_rank = self._sums.pop(name, None) or map(torch.zeros, shapes)
            sums[name] = [part.cpu() for part in of_this_rank]
            ranks.add_up(sums[name])
        return sums


def _noise_scale(count: int, squared_norms: float, squared_sum: float) -> float:
    """The gradient's variance over its square, as in McCandlish et al., 2018."""
    if count < 2:
        return math.nan
    mean_square, square_of_mean = squared_norms / count, squared_sum / count**2
    noise = (mean_square - square_of_mean) / (1 - 1 / count)
    signal = (count * square_of_mean - mean_square) / (count - 1)
    return noise / signal if signal > 0 else math.inf  # Else the signal is lost in the noise.
