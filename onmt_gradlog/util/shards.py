"""Tensors that `fully_shard` has cut into one block of rows for each rank."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, TypeGuard

from torch import Tensor

if TYPE_CHECKING:  # Older versions of torch lack this module.
    from torch.distributed.tensor import DTensor


def is_sharded(tensor: Tensor) -> TypeGuard[DTensor]:
    return hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """This rank's block, which may be empty. Any other tensor is returned as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def first_row(tensor: Tensor) -> int:
    """Where this rank's block begins. The blocks are as `torch.chunk` cuts them."""
    if not is_sharded(tensor):
        return 0
    mesh = tensor.device_mesh
    return min(len(tensor), mesh.get_local_rank() * math.ceil(len(tensor) / mesh.size()))


def is_cut_by_rows(tensor: DTensor, ranks: int) -> bool:
    """Whether the blocks of all the ranks, one after another, are the whole tensor."""
    placements = tensor.placements
    return len(placements) == 1 and placements[0].is_shard(0) and tensor.device_mesh.size() == ranks
