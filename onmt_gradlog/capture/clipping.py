"""Tells whether clipping is all that has happened to the gradients since they were read.

If so, `applied_grad` is `grad` times one number, and needs no read of its own. On a large model
on the CPU, that read would double the cost of the gradients. Anywhere else it is cheap.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

SMALLEST_MODEL = 1 << 21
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

    @classmethod
    def where_worthwhile(cls, gradients: Mapping[str, Tensor]) -> "ClipLedger | None":
        tensors = gradients.values()
        if sum(grad.numel() for grad in tensors) < SMALLEST_MODEL:
            return None
        is_plain = (
            g.is_cpu and g.dtype is torch.float32 and g.layout is torch.strided for g in tensors
        )
        return cls(gradients) if all(is_plain) else None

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
        if not factor > _SMALLEST_FACTOR:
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
    return torch.cat(
        [grad.detach().reshape(-1)[:: grad.numel() // _SPOTS + 1] for grad in gradients]
    )
