"""Copies of the first few sentences of tensors in a running pass, and of their gradients."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..measure.values import widened

Arrange = Callable[[Tensor], Tensor]


class LayerCall(NamedTuple):
    """One call of one recurrent layer. Its tensors are on the tape, under `(number, what)`."""

    number: int
    layer: int
    weights: list[Sequence[Tensor]]  # For each direction.
    batch_size: int
    lengths: list[int] | None = None  # Of the kept sentences, if the call was packed.


class Tape:
    """Reads only: it holds no graph, and its hooks return nothing, so the pass is unchanged.

    Nor does it raise inside that pass. A failure waits in `error`.
    """

    def __init__(self, sentences: int | None, gradients: bool = True) -> None:
        self.sentences = sentences
        self.values: dict[Hashable, Tensor] = {}
        self.gradients: dict[Hashable, Tensor] = {}
        self.calls: dict[nn.Module, list[LayerCall]] = {}
        self.error: Exception | None = None
        self.awaits_gradients = False
        self._wants_gradients = gradients
        self._numbered = 0

    def add_call(
        self,
        module: nn.Module,
        layer: int,
        weights: list[Sequence[Tensor]],
        batch_size: int,
        lengths: list[int] | None = None,
    ) -> int:
        self._numbered += 1
        call = LayerCall(self._numbered, layer, weights, batch_size, lengths)
        self.calls.setdefault(module, []).append(call)
        return call.number

    def keep_value(self, key: Hashable, tensor: Tensor, arrange: Arrange | None = None) -> None:
        with self.guarded():
            self.values[key] = self._copy(tensor, arrange)

    def keep_gradient(self, key: Hashable, tensor: Tensor, arrange: Arrange | None = None) -> None:
        def keep(gradient: Tensor | None) -> None:
            # None is for an output that the loss never used. A pass that builds a graph, as for
            # a gradient penalty, is not that of the loss. A sharded loss may call twice.
            if gradient is not None and not torch.is_grad_enabled():
                with self.guarded():
                    copy, earlier = self._copy(gradient, arrange), self.gradients.get(key)
                    self.gradients[key] = copy if earlier is None else copy + earlier

        if self._wants_gradients and tensor.requires_grad:
            self.awaits_gradients = True
            tensor.register_hook(keep)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error = self.error or error.with_traceback(None)  # Its frames hold the graph.

    def _copy(self, tensor: Tensor, arrange: Arrange | None) -> Tensor:
        tensor = tensor.detach()
        chosen = (arrange(tensor) if arrange else tensor)[: self.sentences]
        return chosen.to(widened(chosen.dtype), copy=True)
