"""The other processes of a distributed run. Alone, every method is trivial."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, distributed

from ..errors import GradlogError

T = TypeVar("T")


@dataclass(frozen=True)
class Peers:
    """Every rank must call these methods at the same points."""

    size: int = 1
    rank: int = 0
    on_this_host: int = 1

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value)
        return values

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
