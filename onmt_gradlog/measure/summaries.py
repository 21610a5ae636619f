"""Exact statistics of many things at once, in a form that can be joined without the values."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from ..datatypes.histograms import SHIFT

# A histogram counts the top 12 bits of each float32: its sign, its exponent and three bits of
# its mantissa. These bins never move, so counts add up across pieces, parameters and sentences.
CODES = 1 << (32 - SHIFT)

# The columns of `Summaries.table`. All but the last describe the finite values alone, and
# SPREAD is the norm of their deviations from the mean.
COUNT, MEAN, SPREAD, LOW, HIGH, ZEROS, NONFINITE = range(7)
NOTHING = (0.0, 0.0, 0.0, np.inf, -np.inf, 0.0, 0.0)
STATS = ("norm", "mean", "std", "min", "max", "zero_fraction", "nonfinite")


class Norms(NamedTuple):
    """For each thing, the L2 norm of its finite values and a count of the others."""

    values: ndarray
    nonfinite: ndarray

    @property
    def total(self) -> float:
        return float(np.hypot.reduce(self.values, initial=0.0))


@dataclass(frozen=True)
class Summaries:
    """A row of sums for each of several tensors, from which all its statistics follow."""

    table: ndarray  # (things, 7), in float64.
    bins: ndarray | None = None  # (things, CODES)
    part_norms: ndarray | None = None  # Of the parts that were asked for, end to end.

    @classmethod
    def empty(cls, things: int, bins: bool) -> "Summaries":
        counts = np.zeros((things, CODES), np.int64) if bins else None
        return cls(np.tile(NOTHING, (things, 1)), counts)

    @classmethod
    def stacked(cls, parts: Sequence["Summaries"]) -> "Summaries":
        bins = [part.bins for part in parts if part.bins is not None]
        return cls(np.vstack([part.table for part in parts]), np.vstack(bins) if bins else None)

    @cached_property
    def norms(self) -> Norms:
        table = self.table
        level = np.sqrt(table[:, COUNT]) * table[:, MEAN]
        return Norms(np.hypot(table[:, SPREAD], level), table[:, NONFINITE])

    def take(self, places: ndarray | slice) -> "Summaries":
        return Summaries(self.table[places], None if self.bins is None else self.bins[places])

    def __or__(self, other: "Summaries") -> "Summaries":
        """Row by row, the summary of both sets of values."""
        things = len(self.table)
        pairs = np.stack([self.table, other.table], axis=1).reshape(2 * things, -1)
        bins = None if self.bins is None or other.bins is None else self.bins + other.bins
        parts = None
        if self.part_norms is not None and other.part_norms is not None:
            parts = np.hypot(self.part_norms, other.part_norms)
        return Summaries(joined(pairs, np.arange(0, 2 * things, 2)), bins, parts)

    def stats(self) -> ndarray:
        """A row for each of `STATS`. Where no value is finite, only their count is given."""
        count, mean, spread, low, high, zeros, nonfinite = self.table.T
        divisor = np.maximum(count, 1)
        std, zero_fraction = spread / np.sqrt(divisor), zeros / divisor
        stats = np.array([self.norms.values, mean, std, low, high, zero_fraction, nonfinite])
        if np.count_nonzero(count) < len(count):
            stats[:-1, count == 0] = np.nan
        return stats + 0.0  # The sum turns -0.0 into 0.0.


def joined(parts: ndarray, starts: ndarray) -> ndarray:
    """A row for each run of a table's rows (Chan, Golub and LeVeque, 1979). None may be empty."""
    if len(starts) == len(parts):
        return parts
    ends = np.append(starts[1:], len(parts))
    owner = np.repeat(np.arange(len(starts)), ends - starts)
    whole, counts = np.empty((len(starts), len(NOTHING))), [COUNT, ZEROS, NONFINITE]
    whole[:, counts] = np.add.reduceat(parts[:, counts], starts)
    whole[:, LOW] = np.minimum.reduceat(parts[:, LOW], starts)
    whole[:, HIGH] = np.maximum.reduceat(parts[:, HIGH], starts)
    weights = parts[:, COUNT] / np.maximum(whole[owner, COUNT], 1)
    mean = np.add.reduceat(weights * parts[:, MEAN], starts)
    # Held to the range, so that equal values have no spread at all.
    whole[:, MEAN] = np.where(whole[:, COUNT], mean.clip(whole[:, LOW], whole[:, HIGH]), 0)
    between = np.sqrt(parts[:, COUNT]) * (parts[:, MEAN] - whole[owner, MEAN])
    whole[:, SPREAD] = np.hypot.reduceat(np.hypot(parts[:, SPREAD], between), starts)
    return whole


def of_zeros(counts: ndarray, bins: bool) -> Summaries:
    zeros = Summaries.empty(len(counts), bins)
    zeros.table[:, COUNT] = zeros.table[:, ZEROS] = counts
    zeros.table[counts > 0, LOW] = zeros.table[counts > 0, HIGH] = 0
    if zeros.bins is not None:
        zeros.bins[:, 0] = counts
    return zeros


def starts_of(lengths: ndarray | Sequence[int]) -> ndarray:
    return np.cumsum(lengths, dtype=np.int64) - np.asarray(lengths, np.int64)
