"""Stands in for `optimizer.step`, and for a loss scaler's, with a recorded step."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import TracebackType

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..capture.parameters import Parameters
from ..errors import NonFiniteGradient
from ..training.step import Step
from ..util.intercept import intercept
from ..util.protocols import LossScaler
from ..util.shadow import shadow

# Takes the loss scale if there is a scaler, and a closure's loss if there is a closure.
RecordedStep = Callable[[float | None, object], AbstractContextManager[Step]]


def unscale_once(scaler: LossScaler, optimizer: Optimizer) -> None:
    try:
        scaler.unscale_(optimizer)
    except RuntimeError as error:
        if "already been called" not in str(error):
            raise


@contextmanager
def without_gradients(parameters: Sequence[Tensor]) -> Iterator[None]:
    """An optimizer passes over a parameter that has no gradient, so this skips its step."""
    gradients = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient


class _Abandoned(Exception):
    """Leaves an optimizer in the middle of a step that is to be skipped."""


class _Uncompiled:
    """Keeps a context's two ends out of `torch.compile`, which still gets what lies between."""

    def __init__(self, context: AbstractContextManager[Step]) -> None:
        self._context = context

    @torch.compiler.disable
    def __enter__(self) -> Step:
        return self._context.__enter__()

    @torch.compiler.disable
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> bool | None:
        return self._context.__exit__(kind, error, trace)


class Stepping:
    """Makes each call of the optimizer's `step` a recorded one, and clips inside it."""

    def __init__(
        self,
        recorded: RecordedStep,
        parameters: Parameters,
        optimizer: Optimizer,
        scaler: LossScaler | None,
        max_norm: float,
        policy: str,
    ) -> None:
        self._recorded = recorded
        self._optimizer = optimizer
        self._parameters = parameters
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._max_norm = max_norm
        self._policy = policy
        self._plain_step: Callable[..., object] = optimizer.step
        self._scaled: Step | None = None  # The open step, while the scaler makes it.

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.enter_context(intercept(self._optimizer, "step", self._step))
            # A scheduler that is made later wraps our step in turn. This takes its wrapper off.
            undo.enter_context(shadow(self._optimizer, step=self._optimizer.step))
            if self._scaler is not None:
                undo.enter_context(intercept(self._scaler, "step", self._scaled_step))
            yield

    def _step(
        self,
        plain: Callable[..., object],
        closure: Callable[[], object] | None = None,
        **kwargs: object,
    ) -> object:
        if self._scaled is not None:  # The scaler calls, and the step is open already.
            return plain(**kwargs) if self._scaled.proceeds else None
        if closure is not None:
            return self._closure_step(closure, kwargs)
        with self._open() as step:
            return plain(**kwargs) if step.proceeds else None

    def _scaled_step(
        self, plain: Callable[..., object], optimizer: object, *args: object, **kw: object
    ) -> object:
        """We stand in for the scaler, since on an overflow it never calls the optimizer."""
        if optimizer is not self._optimizer or self._scaler is None:
            return plain(optimizer, *args, **kw)
        unscale_once(self._scaler, optimizer)
        with self._open(self._scaler.get_scale()) as step, shadow(self, _scaled=step):
            # Accelerate calls the optimizer's own `step`, past ours.
            skipped = [] if step.proceeds else self._held()
            with without_gradients(skipped):
                return plain(optimizer, *args, **kw)

    @torch.compiler.disable
    def _closure_step(self, closure: Callable[[], object], kwargs: dict[str, object]) -> object:
        with torch.enable_grad():
            pending = [closure()]
        loss = pending[0]
        with self._open(None, loss) as step:

            def evaluate() -> object:
                if pending:  # The first evaluation is done, read and edited.
                    return pending.pop()
                again = closure()
                if not step.revisit():
                    raise _Abandoned
                self._clip(step)
                return again

            if step.proceeds:
                with self._undone_if_not_finite():
                    loss = self._plain_step(evaluate, **kwargs)
        return loss

    @torch.compiler.disable
    def _open(self, loss_scale: float | None = None, loss: object = None) -> _Uncompiled:
        return _Uncompiled(self._ready_to_update(loss_scale, loss))

    @contextmanager
    def _ready_to_update(self, loss_scale: float | None, loss: object) -> Iterator[Step]:
        with self._recorded(loss_scale, loss) as step:
            if step.proceeds:
                self._clip(step)
                step.consume()
            yield step

    def _clip(self, step: Step) -> None:
        if self._max_norm > 0:
            step.clip(self._held(), self._max_norm)

    def _held(self) -> list[Tensor]:
        return list(self._parameters.optimized.values())

    @contextmanager
    def _undone_if_not_finite(self) -> Iterator[None]:
        """L-BFGS has moved the weights and its state by the time an evaluation goes bad."""
        optimizer, policy = self._optimizer, self._policy
        weights, state = [], {}
        if policy != "continue":
            weights = [(param, param.detach().clone()) for param in self._held()]
        if policy == "skip":
            state = {param: copy.deepcopy(kept) for param, kept in optimizer.state.items()}
        try:
            yield
        except (_Abandoned, NonFiniteGradient) as error:
            for param, before in weights:
                param.detach().copy_(before)
            if policy == "skip":
                optimizer.state.clear()
                optimizer.state.update(state)
            if isinstance(error, NonFiniteGradient):
                raise
