"""What we use of objects whose class differs between versions of torch."""

from typing import Protocol

from torch.optim import Optimizer


class LossScaler(Protocol):
    """Torch's `GradScaler`, for any device."""

    def is_enabled(self) -> bool: ...

    def get_scale(self) -> float: ...

    def unscale_(self, optimizer: Optimizer) -> None: ...

    def step(self, optimizer: Optimizer) -> object: ...
