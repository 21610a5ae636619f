"""Tensors as flat pieces of bounded size, and small results brought to the host together."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

_BLOCK = 512
_SAMPLE_STRIDE = 4099  # A prime, so that it does not fall in step with the rows.


def stored_values(tensor: Tensor) -> Tensor:
    """The elements as one real vector; of a sparse tensor, only those that it stores."""
    values = tensor.detach()
    if values.is_sparse:
        values = values.coalesce().values()
    if values.is_complex():
        values = torch.view_as_real(values)
    return values.reshape(-1)


def implicit_zeros(tensor: Tensor, values: Tensor) -> int:
    return tensor.numel() - values.numel() if tensor.is_sparse else 0


def piece_size(tensor: Tensor) -> int:
    """Bounds every temporary. A GPU gets larger pieces, since each one costs kernel launches."""
    return 1 << 20 if tensor.is_cpu else 1 << 23


def pieces(values: Tensor, size: int | None = None) -> Iterator[Tensor]:
    """Non-empty slices of a vector, in fp32 or wider."""
    size, length = size or piece_size(values), values.numel()
    for start in range(0, length, size):
        piece = values if length <= size else values[start : start + size]
        yield piece if piece.dtype in (torch.float32, torch.float64) else piece.float()


def without_zero_blocks(piece: Tensor) -> Tensor:
    """An embedding's gradient is zeros but for a few rows, and one fast read can drop those.

    A sample decides only whether that read is worth it; whatever is dropped is exactly zero.
    """
    size = piece.numel()
    if size < 64 * _BLOCK or size % _BLOCK or not piece.is_cpu or piece.stride(0) != 1:
        return piece
    sample = piece.numpy()[::_SAMPLE_STRIDE]
    if 2 * np.count_nonzero(sample) > len(sample):
        return piece
    blocks = piece.view(-1, _BLOCK)
    filled = np.flatnonzero(blocks.view(torch.uint8).amax(dim=1).numpy())
    return blocks.index_select(0, torch.from_numpy(filled)).view(-1)


def to_host(scalars: Sequence[Tensor]) -> list[float]:
    """The values of zero-dimensional tensors, with one copy for each device and type."""
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for index, scalar in enumerate(scalars):
        groups.setdefault((scalar.device, scalar.dtype), []).append(index)
    values = [0.0] * len(scalars)
    for indices in groups.values():
        copied = torch.stack([scalars[index] for index in indices]).tolist()
        for index, value in zip(indices, copied, strict=True):
            values[index] = value
    return values
