"""Exact log-scale histograms, in one pass and without sorting.

The top 12 bits of a float32 are its sign, its exponent and three bits of its mantissa.
Counting those bits counts the values in fixed bins, eight to each power of two. Since the
bins never move, counts can be added across pieces, parameters and sentences.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ..records.rows import Histogram
from .pieces import implicit_zeros, pieces, stored_values, without_zero_blocks
from .statistics import Summary

_SHIFT = 20
_CODES = 1 << (32 - _SHIFT)
_NEGATIVE = _CODES // 2  # The first code with the sign bit set.
_FINITE = _NEGATIVE - 8  # The codes from here to the next sign are infinity and NaN.
# Magnitudes more than 24 powers of two under the largest share the bin around zero.
_KEPT = 24 * 8
_LOWER_BOUNDS = (np.arange(_FINITE + 1, dtype=np.uint32) << _SHIFT).view(np.float32)


def count_bins(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """For each tensor, how many of its values have each code."""
    if not tensors:
        return {}
    counted = [_count(tensor) for tensor in tensors.values()]
    together = torch.stack([counts.to(counted[0].device) for counts in counted])
    return dict(zip(tensors, together.cpu().numpy(), strict=True))


def _count(tensor: Tensor) -> Tensor:
    values = stored_values(tensor)
    counts = torch.zeros(_CODES, dtype=torch.int64, device=values.device)
    zeros = implicit_zeros(tensor, values)
    for whole in pieces(values):
        piece = without_zero_blocks(whole)
        zeros += len(whole) - len(piece)
        codes = _as_float32(piece).view(torch.int32) >> _SHIFT
        counts += torch.bincount(codes.bitwise_and_(_CODES - 1), minlength=_CODES)
    if zeros:
        counts[0] += zeros
    return counts


def _as_float32(piece: Tensor) -> Tensor:
    """Rounded toward zero, so that no float64 crosses an edge or becomes infinite."""
    narrow = piece.float()
    if piece.dtype == torch.float32:
        return narrow
    return narrow.where(narrow.abs() <= piece.abs(), narrow.nextafter(torch.zeros_like(narrow)))


def to_histogram(bins: np.ndarray, summary: Summary, factor: float = 1.0) -> Histogram:
    """Edges and counts for values that were multiplied by `factor` after they were counted.

    `summary` describes the multiplied values; its minimum and maximum are the outer edges.
    """
    if not summary.count:
        return Histogram(np.zeros(1), np.zeros(0, dtype=np.int64), 0.0, 0.0)
    positive, negative = bins[:_FINITE], bins[_NEGATIVE : _NEGATIVE + _FINITE]
    end = int(np.flatnonzero(positive + negative)[-1]) + 1
    start = max(1, end - _KEPT)
    middle = positive[:start].sum() + negative[:start].sum()
    counts = np.concatenate([negative[start:end][::-1], [middle], positive[start:end]])
    bounds = (_LOWER_BOUNDS[start : end + 1] * np.float32(factor)).astype(np.float64)
    # A negative bin includes its right end, where NumPy's include their left: move one step.
    edges = np.concatenate([np.nextafter(-bounds[::-1], 0), bounds])

    filled = np.flatnonzero(counts)
    kept = np.union1d(filled, filled + 1)  # A run of empty bins becomes one bin.
    edges = edges[kept].clip(summary.low, summary.high)
    edges[0], edges[-1] = summary.low, summary.high
    return Histogram(
        edges, counts[kept[:-1]], summary.mean * summary.count, summary.norm * summary.norm
    )
