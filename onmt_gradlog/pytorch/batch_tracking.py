"""Follows the batches whose rows a loop has named, from their forward pass to the step."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from ..capture.parameters import Parameters
from ..util.error_trap import ErrorTrap
from ..util.intercept import intercept
from ..util.messages import describe_error
from .batch_labels import BatchLabels
from .cross_entropy import criterion_under
from .loop_batch import LoopBatch
from .model import is_in_backward_pass, is_plain_training_pass, unwrapped, why_no_hooks
from .module_calls import Output, RecordedCall, RowAxes, call_for_outputs

# What one step may keep of the gradients at the model's outputs. With a large vocabulary these
# are far larger than the batches themselves.
MOST_BYTES = 256_000_000
# Batches that a loop names but never trains on, as in validation, are dropped after so many more.
_MOST_WAITING = 8


class BatchTracker:
    """It has no hook until a batch is named, and none during the step itself."""

    def __init__(self, parameters: Parameters) -> None:
        self._model = model = unwrapped(parameters.model)[1]
        self._why_no_hooks = why_no_hooks(parameters.model)
        self._obstacle = self._why_no_hooks or (parameters.is_sharded and "the weights are sharded")
        self._modules = [model, *_parts(model)]
        self._may_be_time_first = any(
            getattr(module, "batch_first", True) is False for module in model.modules()
        )
        self._hooks: ExitStack | None = None
        self._batches: list[LoopBatch] = []
        self._is_inside_call = False
        self._bytes = 0
        self._trap = ErrorTrap()

    def begin(self, labels: BatchLabels) -> None:
        waiting = [batch for batch in self._batches if not batch.was_trained_on]
        if len(waiting) == _MOST_WAITING:
            self._batches.remove(waiting[0])
        self._batches.append(LoopBatch(labels, self._obstacle or ""))
        if self._hooks is None:
            self._hooks = hooks = ExitStack()
            hooks.enter_context(intercept(torch.autograd, "backward", self._backward))
            for module in () if self._why_no_hooks else self._modules:
                hooks.enter_context(intercept(module, "forward", partial(self._forward, module)))

    def take(self, divisor: float) -> list[LoopBatch]:
        """Those that were trained on. `divisor` leads from their backward passes to `grad`."""
        self.close()
        batches = [batch for batch in self._batches if batch.was_trained_on]
        trap, self._batches, self._bytes, self._trap = self._trap, [], 0, ErrorTrap()
        for batch in batches:
            batch.divisor = divisor
            if trap.error:
                batch.obstacle = describe_error(trap.error)
        return batches

    def close(self) -> None:
        if self._hooks is not None:
            self._hooks.close()
            self._hooks = None

    def _forward(
        self, module: nn.Module, plain: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        if not is_plain_training_pass() or self._is_inside_call or is_in_backward_pass():
            return plain(*args, **kwargs)
        batch, call = self._batches[-1], None
        if batch.was_trained_on:  # These rows may be others, which the loop has not named.
            return plain(*args, **kwargs)
        with self._trap.catching():
            call = RecordedCall(module, args, kwargs, RowAxes(batch.rows, self._may_be_time_first))
        self._is_inside_call = True
        try:
            result, outputs = call_for_outputs(module, plain, args, kwargs)
        finally:
            self._is_inside_call = False
        with self._trap.catching():
            if call:
                batch.calls.append(call)
                for output, tensor in call.note_outputs(outputs):
                    tensor.register_hook(self._trap.hook(partial(self._keep, batch, output)))
        return result

    def _keep(self, batch: LoopBatch, output: Output, gradient: Tensor | None) -> None:
        # A backward pass that builds a graph, as for a gradient penalty, is not that of the loss.
        if gradient is None or torch.is_grad_enabled() or batch not in self._batches:
            return
        batch.was_trained_on = True
        self._bytes += gradient.numel() * gradient.element_size()
        if self._bytes > MOST_BYTES:
            batch.obstacle = batch.obstacle or (
                f"the gradients at the model's outputs take more than the {MOST_BYTES // 10**6} MB "
                "that gradlog keeps"
            )
        if not batch.obstacle:
            output.gradient = gradient if output.gradient is None else output.gradient + gradient

    def _backward(
        self, plain: Callable[..., object], tensors: object, *args: object, **kwargs: object
    ) -> object:
        batch = self._batches[-1]
        if not is_in_backward_pass() and not batch.was_trained_on:
            batch.was_trained_on = True
            with self._trap.catching():
                if isinstance(tensors, Tensor):
                    batch.criterion = criterion_under(tensors)
        return plain(tensors, *args, **kwargs)


def _parts(model: nn.Module) -> Iterator[nn.Module]:
    """A loop may call these in place of the model, as a `training_step` in Lightning often does."""
    for child in model.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _parts(child)
        elif next(child.parameters(), None) is not None:
            yield child
