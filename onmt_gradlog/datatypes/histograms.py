"""Histograms with eight bins to each power of two.

The edges of the bins are fixed numbers: the float32 values whose last 20 bits are zero. So a
histogram needs only the number of its first bin and its counts, and its edges follow from those.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

SHIFT = 20  # The bits of a float32 that its bin does not depend on.
# The lower end of each bin of magnitudes. The last one is infinity.
BOUNDS = (np.arange(255 * 8 + 1, dtype=np.uint32) << SHIFT).view(np.float32)
# Magnitudes more than 24 powers of two under the largest share the bin around zero.
BINS_PER_SIGN = 24 * 8
BINS = 2 * BINS_PER_SIGN + 1

# A negative bin includes its right end, but NumPy's bins include their left end. Multiplying a
# negative edge by this moves it to the next float64 on the right.
_INWARD = 1 - 2**-53


class Histograms(NamedTuple):
    """Several histograms of finite values. Each array has a row for each name."""

    names: tuple[str, ...]
    first_bins: ndarray  # The place in `BOUNDS` of the smallest magnitude outside the middle bin.
    counts: ndarray  # `BINS` columns: the negative bins, the one around zero, and the positive.
    ranges: ndarray  # The minimum and the maximum. Both are 0 if there is no value.
    sums: ndarray  # The sum of the values, and the sum of their squares.
    factor: float = 1.0  # After they were counted, all the values were multiplied by this.

    def scaled(self, factor: float) -> "Histograms":
        """The histograms after each float32 value is multiplied by a positive factor."""
        ranges = (self.ranges.astype(np.float32) * np.float32(factor)).astype(np.float64)
        return self._replace(ranges=ranges, sums=self.sums * (factor, factor**2), factor=factor)

    def left_edges(self, bins: ndarray) -> ndarray:
        """For each histogram, the left edges of these bins. `BINS` gives the last right edge."""
        is_negative = bins <= BINS_PER_SIGN
        distances = np.where(is_negative, BINS_PER_SIGN - bins, bins - BINS_PER_SIGN - 1)
        # In float32, so that a scaled edge is rounded as a scaled value is.
        magnitudes = BOUNDS[self.first_bins[:, None] + distances] * np.float32(self.factor)
        return magnitudes.astype(np.float64) * np.where(is_negative, -_INWARD, 1.0)

    def edges_and_counts(self, name: str) -> tuple[ndarray, ndarray]:
        """One histogram, as `numpy.histogram` defines it. Empty bins in a row become one bin."""
        row = self.names.index(name)
        filled = np.flatnonzero(self.counts[row])
        if not len(filled):
            return np.zeros(1), np.zeros(0, np.int64)
        bins = np.union1d(filled, filled + 1)
        edges = self.left_edges(bins)[row]
        edges[0], edges[-1] = self.ranges[row]
        return edges, self.counts[row, bins[:-1]]
