"""From a kernel's counts of each float32 code to histograms."""

from collections.abc import Sequence

import numpy as np
from numpy import ndarray

from ..datatypes.histograms import BINS, BINS_PER_SIGN, BOUNDS, Histograms
from .summaries import CODES, COUNT, HIGH, LOW, MEAN, Summaries

Places = ndarray | slice

_BOUNDS = BOUNDS[:-1].astype(np.float64)


def histograms(
    names: tuple[str, ...],
    summaries: Summaries,
    groups: Sequence[Places] = (),
    singles: Places = slice(None),
) -> Histograms:
    """One histogram for each group of rows, and then one for each single row."""

    def pooled(how: np.ufunc, rows: ndarray) -> ndarray:
        of_groups = (how.reduce(rows[group], keepdims=True) for group in groups)
        return np.concatenate([*of_groups, rows[singles]])

    table, codes = summaries.table, summaries.bins
    assert codes is not None
    sizes = pooled(np.add, table[:, COUNT])
    with np.errstate(over="ignore"):
        sums = np.stack([table[:, MEAN] * table[:, COUNT], summaries.norms.values**2], axis=1)
        sums = pooled(np.add, sums)
    ranges = np.stack([pooled(np.minimum, table[:, LOW]), pooled(np.maximum, table[:, HIGH])], 1)
    ranges[sizes == 0] = 0

    # The outermost bin of each histogram holds its largest magnitude.
    ends = _BOUNDS.searchsorted(np.abs(ranges).max(axis=1), side="right")
    first_bins = np.maximum(1, ends - BINS_PER_SIGN)

    # Only the codes that some histogram needs are added up. Positive ones come before negative.
    start, stop = first_bins.min(initial=CODES), first_bins.max(initial=0) + BINS_PER_SIGN
    by_sign = pooled(np.add, codes.reshape(-1, 2, CODES // 2)[:, :, start:stop])
    counts = np.zeros((len(names), BINS), np.int64)
    for row, first in enumerate((first_bins - start).tolist()):
        positive, negative = by_sign[row, :, first : first + BINS_PER_SIGN]
        counts[row, :BINS_PER_SIGN] = negative[::-1]
        counts[row, BINS_PER_SIGN + 1 :] = positive
    counts[:, BINS_PER_SIGN] = sizes - counts.sum(axis=1)
    return Histograms(names, first_bins, counts, ranges, sums)
