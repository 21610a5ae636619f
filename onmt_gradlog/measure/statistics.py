"""Norms, summaries and cosines that stay right at any size and scale.

Each function takes a fast pass in the tensor's own precision, and repeats in float64 only
the pieces for which that pass cannot be trusted.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .pieces import implicit_zeros, pieces, stored_values, to_host, without_zero_blocks

# One fp32 sum over 32M squares is 0.2% off; rows of this length, joined in float64, are exact.
_ROW = 1024
# Below this norm, the squares that underflow fp32 could matter.
_SMALLEST_TRUSTED_NORM = 1e-14
# Below this share of the mean square, the variance has lost too many digits to cancellation.
_SMALLEST_TRUSTED_VARIANCE = 0.02
_CAREFUL_PIECE = 1 << 18


class Norm(NamedTuple):
    """The L2 norm of the finite values, and a count of the others."""

    value: float
    nonfinite: int = 0


@dataclass(frozen=True)
class Summary:
    """Statistics of the `count` finite values of some tensors."""

    count: int = 0
    norm: float = 0.0
    mean: float = 0.0
    spread: float = 0.0  # The norm of the deviations from the mean.
    low: float = math.inf
    high: float = -math.inf
    zeros: int = 0
    nonfinite: int = 0

    def __add__(self, other: "Summary") -> "Summary":
        """The summary of both sets of values together (Chan, Golub and LeVeque, 1979)."""
        count = self.count + other.count
        if not (self.count and other.count):
            filled, other = (self, other) if self.count else (other, self)
            if not other.nonfinite:
                return filled
            return replace(filled, nonfinite=filled.nonfinite + other.nonfinite)
        gap = other.mean - self.mean
        between = gap * math.sqrt(self.count * other.count / count)
        return Summary(
            count,
            math.hypot(self.norm, other.norm),
            self.mean + gap * (other.count / count),
            math.hypot(self.spread, other.spread, between),
            min(self.low, other.low),
            max(self.high, other.high),
            self.zeros + other.zeros,
            self.nonfinite + other.nonfinite,
        )

    def scaled(self, factor: float) -> "Summary":
        """The summary after every value is multiplied by a positive factor."""
        scaling = ("norm", "mean", "spread", "low", "high")
        return replace(self, **{name: getattr(self, name) * factor for name in scaling})

    def stats(self) -> dict[str, float]:
        if not self.count:
            return {"nonfinite": self.nonfinite}
        return {
            "norm": self.norm,
            "mean": self.mean,
            "std": self.spread / math.sqrt(self.count),
            "min": self.low,
            "max": self.high,
            "zero_fraction": self.zeros / self.count,
            "nonfinite": self.nonfinite,
        }


def total_norm(parts: Iterable[float]) -> float:
    return math.hypot(*parts)


def norms(tensors: Mapping[str, Tensor]) -> dict[str, Norm]:
    """One read of each tensor. A finite sum of squares also proves every value finite."""
    fast = [
        (name, _fast_norm(piece))
        for name, tensor in tensors.items()
        for piece in pieces(stored_values(tensor))
    ]
    found = dict.fromkeys(tensors, 0.0)
    for (name, _), value in zip(fast, to_host([norm for _, norm in fast]), strict=True):
        found[name] = math.hypot(found[name], value)
    doubtful = {
        name: tensors[name]
        for name, value in found.items()
        if not _SMALLEST_TRUSTED_NORM < value < math.inf
    }
    result = {name: Norm(value) for name, value in found.items()}
    for name, summary in summarize(doubtful).items():
        result[name] = Norm(summary.norm, summary.nonfinite)
    return result


def summarize(tensors: Mapping[str, Tensor]) -> dict[str, Summary]:
    return summarize_parts(tensors.items())


def summarize_parts(parts: Iterable[tuple[str, Tensor]]) -> dict[str, Summary]:
    """A name may come many times. Each part is read as it comes, so a fresh one is in cache."""
    named, found, sizes, reductions = [], {}, [], []
    for part, (name, tensor) in enumerate(parts):
        named.append((name, tensor))
        values = stored_values(tensor)
        zeros = implicit_zeros(tensor, values)
        for whole in pieces(values):
            piece = without_zero_blocks(whole)
            zeros += whole.numel() - piece.numel()
            if piece.numel():
                sizes.append((part, piece.numel()))
                reductions += [_fast_norm(piece), piece.sum(), piece.amin(), piece.amax()]
                reductions.append(_count_zeros(piece))
        found[part] = _constant(0.0, zeros)

    host, doubtful = to_host(reductions), {}
    for index, (part, size) in enumerate(sizes):
        summary = _from_fast_pass(size, *host[5 * index : 5 * index + 5])
        if summary is None:
            doubtful[part] = named[part][1]
        else:
            found[part] += summary
    found |= _summarize_carefully(doubtful)

    summaries: dict[str, Summary] = {}
    for (name, _), summary in zip(named, found.values(), strict=True):
        summaries[name] = summaries[name] + summary if name in summaries else summary
    return summaries


def dots(pairs: Mapping[str, tuple[Tensor, Tensor]]) -> dict[str, float]:
    """Inner products, in float64. Of each pair, only the first may be sparse."""
    products = []
    for name, (left, right) in pairs.items():
        if left.is_sparse:
            left = left.coalesce()
            right = right[tuple(left.indices())]
        both = (pieces(stored_values(side), _CAREFUL_PIECE) for side in (left, right))
        products += [(name, a.double().dot(b.double())) for a, b in zip(*both, strict=True)]
    result = dict.fromkeys(pairs, 0.0)
    for (name, _), value in zip(products, to_host([dot for _, dot in products]), strict=True):
        result[name] += value
    return result


def _fast_norm(piece: Tensor) -> Tensor:
    if piece.numel() <= 4 * _ROW:
        return vector_norm(piece, dtype=torch.float64)
    rest = piece.numel() % _ROW
    if not rest:
        return vector_norm(vector_norm(piece.view(-1, _ROW), dim=1), dtype=torch.float64)
    rows = vector_norm(piece[rest:].view(-1, _ROW), dim=1)
    return vector_norm(torch.cat([piece[:rest], rows]), dtype=torch.float64)


def _count_zeros(piece: Tensor) -> Tensor:
    """Twice as fast as `count_nonzero`, and exact: a piece has fewer than 2²⁴ elements."""
    return torch.eq(piece, 0, out=torch.empty_like(piece)).sum()


def _constant(value: float, count: int) -> Summary:
    if not count:
        return Summary()
    zeros = 0 if value else count
    return Summary(count, abs(value) * math.sqrt(count), value, 0.0, value, value, zeros)


def _from_fast_pass(
    count: int, norm: float, total: float, low: float, high: float, zeros: float
) -> Summary | None:
    if low == high and math.isfinite(low):
        return _constant(low, count)
    if not (_SMALLEST_TRUSTED_NORM < norm < 1e150 and math.isfinite(total)):
        return None
    deviations = norm * norm - total * total / count
    if deviations < _SMALLEST_TRUSTED_VARIANCE * norm * norm:
        return None
    return Summary(count, norm, total / count, deviations**0.5, low, high, int(zeros))


def _summarize_carefully(tensors: Mapping[int, Tensor]) -> dict[int, Summary]:
    """Two passes in float64 over the finite values, scaled so that no square can overflow."""
    summaries, sizes, reductions = {}, [], []
    for part, tensor in tensors.items():
        values = stored_values(tensor)
        summaries[part] = _constant(0.0, implicit_zeros(tensor, values))
        for piece in pieces(values, _CAREFUL_PIECE):
            wide = piece.double()
            finite = wide.isfinite()
            count = finite.sum()
            unit = wide.where(finite, 0.0)
            scale = unit.abs().amax().clamp(min=1e-300)
            unit = unit / scale
            mean = unit.sum() / count.clamp(min=1)
            sizes.append((part, piece.numel()))
            reductions += [
                count,
                vector_norm(unit) * scale,
                mean * scale,
                vector_norm((unit - mean) * finite) * scale,
                wide.where(finite, math.inf).amin(),
                wide.where(finite, -math.inf).amax(),
                (wide == 0).sum(),
            ]
    host = to_host(reductions)
    for index, (part, size) in enumerate(sizes):
        kept, norm, average, spread, low, high, zeros = host[7 * index : 7 * index + 7]
        summaries[part] += Summary(
            int(kept), norm, average, spread, low, high, int(zeros), size - int(kept)
        )
    return summaries
