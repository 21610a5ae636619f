"""Copies of the first few sentences of tensors in a running pass, and of their gradients."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

Arrange = Callable[[Tensor], Tensor]


class Tape:
    """Reads only: it holds no graph, and its hooks return nothing, so the pass is unchanged."""

    def __init__(self, sentences: int) -> None:
        self._sentences = sentences
        self.values: dict[Hashable, Tensor] = {}
        self.gradients: dict[Hashable, Tensor] = {}

    def keep_value(self, key: Hashable, tensor: Tensor, arrange: Arrange | None = None) -> None:
        self.values[key] = self._copy(tensor, arrange)

    def keep_gradient(self, key: Hashable, tensor: Tensor, arrange: Arrange | None = None) -> None:
        def keep(gradient: Tensor | None) -> None:
            # An output that the loss never used gets None; a sharded loss may call twice.
            if gradient is not None:
                self.gradients[key] = self._copy(gradient, arrange) + self.gradients.get(key, 0)

        if tensor.requires_grad:
            tensor.register_hook(keep)

    def _copy(self, tensor: Tensor, arrange: Arrange | None) -> Tensor:
        tensor = tensor.detach()
        chosen = (arrange(tensor) if arrange else tensor)[: self._sentences]
        return chosen.to(torch.promote_types(chosen.dtype, torch.float32), copy=True)
