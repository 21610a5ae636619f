"""Tells whether clipping is all that has happened to the gradients since they were read."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

_SPOTS = 64
# Below this, clipping flushes values to zero, which scaling their statistics would not show.
_SMALLEST_FACTOR = 1e-6


class ClipLedger:
    """A fork's optimizer may change gradients in its own way, and two checks look for that.

    Torch counts the in-place changes of each tensor. It misses those made through `.data`,
    so a few values of each gradient are kept and compared as well.
    """

    def __init__(self, gradients: Mapping[str, Tensor]) -> None:
        self._gradients = dict(gradients)
        self._versions = self._current_versions()
        self._spots = _spots(gradients.values())
        self._factors = dict.fromkeys(map(id, gradients.values()), 1.0)

    def note(self, clipped: Iterable[Tensor | None], factor: float) -> None:
        """One clipping call has multiplied each of these gradients in place."""
        for key in filter(self._factors.__contains__, map(id, clipped)):
            self._factors[key] *= factor
            self._versions[key] += 1

    def common_factor(self, gradients: Mapping[str, Tensor]) -> float | None:
        """The one number by which all of `gradients` were multiplied, if that is all."""
        factors = set(self._factors.values())
        if len(factors) != 1 or list(map(id, gradients.values())) != list(self._factors):
            return None
        (factor,) = factors
        half_precision = any(grad.element_size() < 4 for grad in gradients.values())
        if factor != 1 and (half_precision or not factor > _SMALLEST_FACTOR):
            return None
        if any(now > self._versions[key] for key, now in self._current_versions().items()):
            return None
        return (
            factor
            if _spots(gradients.values()).allclose(self._spots * factor, atol=1e-37)
            else None
        )

    def _current_versions(self) -> dict[int, int]:
        return {id(grad): grad._version for grad in self._gradients.values()}


def _spots(gradients: Iterable[Tensor]) -> Tensor:
    flat = [(g._values() if g.is_sparse else g.detach()).reshape(-1) for g in gradients]
    spots = [values[:: values.numel() // _SPOTS + 1].to(flat[0].device) for values in flat]
    return torch.cat(spots) if spots else torch.zeros(0)
