"""From a kernel's counts to histograms with eight bins to each power of two."""

from collections.abc import Sequence

import numpy as np
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view

from ..datatypes.measurements import Histograms
from .summaries import CODES, COUNT, HIGH, LOW, MEAN, SHIFT, Summaries

Places = ndarray | slice

_NEGATIVE = CODES // 2  # The first code with the sign bit set.
_FINITE = _NEGATIVE - 8  # The codes from here to the next sign are infinity and NaN.
# Magnitudes more than 24 powers of two under the largest share the bin around zero.
_KEPT = 24 * 8
_BOUNDS = (np.arange(_FINITE + 1, dtype=np.uint32) << SHIFT).view(np.float32).astype(np.float64)
_BOUNDS_FROM = sliding_window_view(_BOUNDS, _KEPT + 1)
# A negative bin includes its right end, where NumPy's include their left: move one step.
_INWARD = 1 - 2**-53


def histograms(
    names: tuple[str, ...],
    summaries: Summaries,
    groups: Sequence[Places] = (),
    singles: Places = slice(None),
) -> Histograms:
    """One for each group of rows, and then for each single row. The range gives the outer edges."""
    table, bins = summaries.table, summaries.bins
    assert bins is not None
    with np.errstate(over="ignore"):
        sums = [table[:, COUNT], table[:, MEAN] * table[:, COUNT], summaries.norms.values**2]
        totals = _pooled(np.add, np.array(sums).T, groups, singles)
    ends = _pooled(np.maximum, np.array([-table[:, LOW], table[:, HIGH]]).T, groups, singles)
    firsts = np.maximum(1, _BOUNDS[:-1].searchsorted(ends.max(axis=1), side="right") - _KEPT)
    start, stop = (firsts.min(), firsts.max() + _KEPT) if names else (0, _KEPT)
    by_sign = _pooled(np.add, bins.reshape(-1, 2, _NEGATIVE)[:, :, start:stop], groups, singles)

    # Each row's bins from left to right, each under its left edge. The last edge has none.
    own = sliding_window_view(by_sign, _KEPT, axis=2)[np.arange(len(names)), :, firsts - start]
    counts = np.zeros((len(names), 2 * _KEPT + 2), np.int64)
    counts[:, :_KEPT], counts[:, _KEPT + 1 : -1] = own[:, 1, ::-1], own[:, 0]
    counts[:, _KEPT] = totals[:, 0] - counts.sum(axis=1)
    bounds = _BOUNDS_FROM[firsts]
    edges = np.concatenate([bounds[:, ::-1] * -_INWARD, bounds], axis=1)

    filled = counts > 0
    kept = filled.copy()  # The edges on either side of a filled bin: a run of empty ones is one.
    kept[:, 1:] |= filled[:, :-1]
    is_empty = totals[:, 0] == 0
    kept[:, 0] |= is_empty
    ends[is_empty] = 0
    sizes = kept.sum(axis=1)
    edges, last = edges[kept], sizes.cumsum() - 1
    edges[last - sizes + 1], edges[last] = -ends[:, 0], ends[:, 1]
    return Histograms(names, sizes, edges, np.delete(counts[kept], last), totals)


def scaled(found: Histograms, factor: float) -> Histograms:
    """After each float32 value is multiplied by a positive factor. The edges round as they do."""
    edges = (found.edges.astype(np.float32) * np.float32(factor)).astype(np.float64)
    inner, last = edges < 0, found.sizes.cumsum() - 1
    inner[last] = inner[last - found.sizes + 1] = False
    edges[inner] *= _INWARD
    return found._replace(edges=edges, totals=found.totals * (1, factor, factor**2))


def _pooled(how: np.ufunc, rows: ndarray, groups: Sequence[Places], singles: Places) -> ndarray:
    return np.concatenate(
        [*(how.reduce(rows[own], keepdims=True) for own in groups), rows[singles]]
    )
