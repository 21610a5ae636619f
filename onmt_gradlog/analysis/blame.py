"""Finds the first module whose forward or backward output is not finite."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn


class Blame:
    """Run a forward and a backward pass inside `attached()`, then read `culprit` and `place`."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._running: list[str] = []
        self._labels = {"loss": "the loss"}
        self.culprit = ""  # The module's name.
        self.place = ""  # The same in words.

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, module in self._model.named_modules():
                name = name or "model"
                self._labels[name] = f"{name} ({type(module).__name__})"
                hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
                hooks.enter_context(module.register_forward_hook(partial(self._leave, name)))
            yield

    def check(self, culprit: str, place: str, tensor: Tensor | None) -> None:
        if not self.place and tensor is not None and not tensor.isfinite().all():
            self.culprit, self.place = culprit, place

    def _enter(self, name: str, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        self._running.append(name)

        def alias(tensor: Tensor) -> Tensor:
            if not tensor.requires_grad:
                return tensor
            # The alias receives this module's share of the gradient, and no other's.
            own = tensor.view_as(tensor)
            own.register_hook(
                partial(self.check, name, f"the backward output of {self._labels[name]}")
            )
            return own

        return _map_tensors(alias, args)

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        self._running.pop()
        caller, label = self._running[-1] if self._running else "loss", self._labels[name]

        def inspect(tensor: Tensor) -> Tensor:
            self.check(name, f"the forward output of {label}", tensor)
            if tensor.requires_grad:
                place = f"the backward pass of {self._labels[caller]}, on its way into {label}"
                tensor.register_hook(partial(self.check, caller, place))
            return tensor

        _map_tensors(inspect, output)


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: _map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [_map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
