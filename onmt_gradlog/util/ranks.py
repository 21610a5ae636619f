"""The processes of a distributed job. For one process, every method is trivial."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from ..errors import GradlogError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """Every rank must call these methods at the same points."""

    size: int = 1
    rank: int = 0
    on_this_host: int = 1

    @classmethod
    def of_this_job(cls, on_this_host: int = 1) -> "Ranks":
        if not (distributed.is_available() and distributed.is_initialized()):
            return cls()
        return cls(distributed.get_world_size(), distributed.get_rank(), on_this_host)

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value)
        return values

    def any(self, *flags: bool, device: torch.device) -> list[bool]:
        """For each flag, whether any rank has raised it. Light enough for every step."""
        if self.size == 1:
            return list(flags)
        counts = torch.tensor(flags, dtype=torch.int32, device=device)
        distributed.all_reduce(counts)
        return [count > 0 for count in counts.tolist()]

    def add_up(self, tensors: Iterable[Tensor]) -> None:
        if self.size > 1:
            for tensor in tensors:
                distributed.all_reduce(tensor)

    def adopt_first_rank(self, tensors: Iterable[Tensor]) -> None:
        if self.size > 1:
            for tensor in tensors:
                distributed.broadcast(tensor, src=0)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block fails on any rank it fails on all, so that none is left waiting."""
        try:
            yield
        except GradlogError as error:
            self.gather(error)
            raise
        for failure in self.gather(None):
            if failure is not None:
                raise failure
