"""The second seam: the recorder in a plain PyTorch loop. It does not import OpenNMT."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..capture.parameters import Parameters
from ..errors import NonFiniteGradient, UsageError
from ..util.messages import logger
from ..options import NOTHING_ON, TABLE, number, parse_options
from ..util.ranks import Peers
from ..training.recorder import Recorder
from ..records.rows import StepRow
from ..util.shadow import shadow

_STATE_KEYS = [key for key in TABLE if any(w in key for w in ("state", "sentences", "probe"))]


@contextmanager
def watch(
    model: nn.Module,
    optimizer: Optimizer,
    scaler: Any = None,
    max_grad_norm: float = 0,
    **options: Any,
) -> Iterator["Watcher"]:
    """Record, guard and edit every `optimizer.step()` inside the block.

    `options` are those of `onmt-train-gradlog`, without the hidden states. Pass
    `max_grad_norm` instead of clipping, so that `grad` is read before the clipping, and pass
    your `GradScaler` if you use one.
    """
    checked = parse_options({"gradlog_every": 1, **options})
    if asked := [key for key in _STATE_KEYS if options.get(key) and getattr(checked, key) != 0]:
        raise UsageError(
            f"{asked[0]}: watch() records gradients and updates, not hidden states; "
            "those need onmt-train-gradlog or onmt-gradlog trace"
        )
    try:
        max_grad_norm = number(max_grad_norm or 0)
    except ValueError as error:
        raise UsageError(f"max_grad_norm: {error}") from None

    watcher = Watcher()
    with ExitStack() as undo:
        if checked.active:
            groups = [name for name, _ in model.named_children()]
            parameters = Parameters(model, groups, lambda: _held(optimizer))
            recorder = Recorder(checked.for_run(0, "gradlog"), parameters, 1, Peers())
            recorder.open("watch")
            undo.callback(recorder.close)
        else:
            logger.warning(
                NOTHING_ON.replace(", log_updates or log_hidden_states", " or log_updates")
            )
            # Only the clipping is still owed: an unopened recorder writes nothing.
            plain = parse_options({"gradlog_on_nonfinite": "continue"})
            recorder = Recorder(plain, Parameters(model, [], lambda: _held(optimizer)), 1, Peers())
        if checked.active or max_grad_norm > 0:
            seam = _Seam(recorder, watcher, optimizer, scaler, max_grad_norm)
            undo.enter_context(seam.attached())
        yield watcher


class Watcher:
    def __init__(self) -> None:
        self._losses: list[float] | None = None

    def log_loss(self, loss: Tensor | float) -> None:
        """Call before the step. With accumulation, its `loss` is the mean of these calls."""
        if self._losses is not None:
            self._losses.append(float(loss.detach() if isinstance(loss, Tensor) else loss))


class _Abandoned(Exception):
    """Leaves an optimizer in the middle of a step that is to be skipped."""


class _Seam:
    def __init__(
        self,
        recorder: Recorder,
        watcher: Watcher,
        optimizer: Optimizer,
        scaler: Any,
        max_grad_norm: float,
    ) -> None:
        self._recorder = recorder
        self._optimizer = optimizer
        self._scaler: Any = scaler if scaler is not None and scaler.is_enabled() else None
        self._max_grad_norm = max_grad_norm
        self._plain_step: Callable[..., Any] = optimizer.step
        self._steps = 0
        self._losses: list[float] = []
        watcher._losses = self._losses

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.enter_context(self._stepping(self._step))
            if self._scaler is not None:
                step = functools.partial(self._scaled_step, self._scaler.step)
                undo.enter_context(shadow(self._scaler, step=step))
            yield

    def _stepping(self, replacement: Callable[..., Any]) -> Any:
        # A bound method that keeps the old one's marks, since schedulers look for both.
        @functools.wraps(self._plain_step)
        def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            return replacement(*args, **kwargs)

        return shadow(self._optimizer, step=MethodType(step, self._optimizer))

    def _step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        if closure is not None:
            return self._closure_step(closure, kwargs)
        result = self._plain_step(**kwargs) if self._begin() else None
        self._end()
        return result

    def _scaled_step(self, plain: Callable[..., Any], optimizer: Any, *args: Any, **kw: Any) -> Any:
        """The scaler's step is the seam, since on an overflow it never calls the optimizer."""
        if optimizer is not self._optimizer:
            return plain(optimizer, *args, **kw)
        try:
            self._scaler.unscale_(optimizer)
        except RuntimeError as error:
            if "already been called" not in str(error):
                raise
        proceed = self._begin(self._scaler.get_scale())
        with self._stepping(self._plain_step if proceed else lambda *args, **kwargs: None):
            result = plain(optimizer, *args, **kw)
        self._end()
        return result

    def _closure_step(self, closure: Callable[[], Any], kwargs: dict[str, Any]) -> Any:
        with torch.enable_grad():
            loss = closure()
        if not self._losses and isinstance(loss, Tensor) and loss.numel() == 1:
            self._losses.append(float(loss.detach()))
        if self._begin():
            pending = [loss]

            def evaluate() -> Any:
                if pending:  # The first evaluation is done, read and edited.
                    return pending.pop()
                again = closure()
                if not self._recorder.revisit():
                    raise _Abandoned
                self._clip()
                return again

            with self._undone_if_not_finite():
                loss = self._plain_step(evaluate, **kwargs)
        self._end()
        return loss

    @contextmanager
    def _undone_if_not_finite(self) -> Iterator[None]:
        """L-BFGS has moved the weights and its state by the time an evaluation goes bad."""
        optimizer, policy = self._optimizer, self._recorder.options.gradlog_on_nonfinite
        weights = (
            [] if policy == "continue" else [(p, p.detach().clone()) for p in _held(optimizer)]
        )
        state = {p: copy.deepcopy(own) for p, own in optimizer.state.items() if policy == "skip"}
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

    def _begin(self, loss_scale: float | None = None) -> bool:
        self._steps += 1
        row = StepRow(self._steps, max(1, len(self._losses)), loss_scale=loss_scale or 1.0)
        row.site = "batch" if row.micro_batches == 1 else "accumulated"
        if self._losses:
            row.loss = sum(self._losses) / len(self._losses)
        row.learning_rate = float(self._optimizer.param_groups[0].get("lr") or 0.0)
        proceed = self._recorder.begin(row, scaled=loss_scale is not None)
        if proceed:
            self._clip()
            self._recorder.consume()
        return proceed

    def _clip(self) -> None:
        if self._max_grad_norm > 0:
            self._recorder.clip(_held(self._optimizer), self._max_grad_norm)

    def _end(self) -> None:
        self._losses.clear()
        self._recorder.end()


def _held(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]
