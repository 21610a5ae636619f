"""From a kernel's counts to histograms with eight bins to each power of two."""

import numpy as np

from ..records.statistics import Histogram
from .summaries import CODES, COUNT, HIGH, LOW, MEAN, SHIFT, Summaries

_NEGATIVE = CODES // 2  # The first code with the sign bit set.
_FINITE = _NEGATIVE - 8  # The codes from here to the next sign are infinity and NaN.
# Magnitudes more than 24 powers of two under the largest share the bin around zero.
_KEPT = 24 * 8
_BOUNDS = (np.arange(_FINITE + 1, dtype=np.uint32) << SHIFT).view(np.float32)


def histograms(summaries: Summaries, factor: float = 1.0) -> list[Histogram]:
    """One for each row. Its minimum and maximum are the outer edges.

    `factor` is that by which the values were multiplied after their bins were counted.
    """
    table, bins = summaries
    assert bins is not None
    count, low, high = table[:, COUNT], table[:, LOW], table[:, HIGH]
    largest = np.searchsorted(_BOUNDS[:-1], np.maximum(-low, high) / factor, side="right")
    largest = np.minimum(largest + (factor != 1), _FINITE)  # That division may have rounded down.
    codes = np.maximum(1, largest - _KEPT)[:, None] + np.arange(_KEPT + 1)
    rows, lower = np.arange(len(table))[:, None], codes[:, :-1]
    negative, positive = bins[rows, lower[:, ::-1] + _NEGATIVE], bins[rows, lower]
    middle = count.astype(np.int64) - negative.sum(axis=1) - positive.sum(axis=1)
    counts = np.hstack([negative, middle[:, None], positive, np.zeros_like(rows)])
    bounds = (_BOUNDS[codes] * np.float32(factor)).astype(np.float64)
    # A negative bin includes its right end, where NumPy's include their left: move one step.
    edges = np.hstack([(-bounds[:, ::-1]) * (1 - 2**-53), bounds])

    kept = counts > 0  # The edges on either side of a filled bin: a run of empty ones becomes one.
    kept[:, 1:] |= counts[:, :-1] > 0
    sizes = kept.sum(axis=1)
    edges, counts = edges[kept].clip(low.repeat(sizes), high.repeat(sizes)), counts[kept]
    ends, filled = sizes.cumsum(), sizes > 0
    edges[(ends - sizes)[filled]], edges[ends[filled] - 1] = low[filled], high[filled]
    with np.errstate(over="ignore"):
        sums = np.stack([table[:, MEAN] * count, summaries.norms.values**2], axis=1)
    return [
        Histogram(edges[end - size : end], counts[end - size : end - 1], *own)
        if size
        else Histogram(np.zeros(1), counts[:0], 0.0, 0.0)
        for end, size, own in zip(ends.tolist(), sizes.tolist(), sums.tolist(), strict=True)
    ]
