"""`watch`: the recorder in a plain PyTorch loop."""

import atexit
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ContextDecorator, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..capture.parameters import Parameters
from ..datatypes.rows import StepRow
from ..errors import UsageError
from ..options import NOTHING_ON, Options, number, parse_options, whole
from ..store.launches import Source
from ..training.quantity import Passes
from ..training.recorder import Recorder
from ..training.step import Step
from ..util.messages import logger
from ..util.ranks import Ranks
from .mistakes import STILL_STEPS, IdleOptimizer, OwnClipping, Untrained
from .model import groups, unwrapped
from .rnn_calls import LoopStates, Told
from .sharing import Sharing
from .stepping import Stepping

_NEED_A_TRANSLATION_MODEL = ("gradlog_probe_src", "gradlog_probe_tgt", "gradlog_heads")

# Those that are open: each is closed at exit, and must know of the others' optimizers and folders.
_watchers: list["Watcher"] = []


def watch(
    model: nn.Module,
    optimizer: Optimizer,
    scaler: Any = None,
    max_grad_norm: float = 0,
    *,
    start_step: int = 1,
    **options: Any,
) -> "Watcher":
    """Record, guard and edit every `optimizer.step()` from now on.

    Args:
        model: Any module. Its `nn.LSTM`, `nn.GRU`, `nn.RNN` and their cells give the states.
        optimizer: The one whose steps are recorded.
        scaler: Your `GradScaler`, if you use one.
        max_grad_norm: Pass this instead of clipping, so that `grad` is read before the clipping.
        start_step: The number of the next step. Over 1, it continues the run in the folder.
        **options: Those of `onmt-train-gradlog`, except the probes and `gradlog_heads`.

    Returns:
        A `Watcher`. It ends with `close()`, with its `with` block, or with the program.

    Example:
        >>> watcher = onmt_gradlog.watch(model, optimizer, log_hidden_states=True)
        >>> loss = criterion(model(x), y)
        >>> loss.backward()
        >>> watcher.log_loss(loss)
        >>> optimizer.step()
    """
    checked = parse_options({"gradlog_every": 1, **options})
    if not isinstance(model, nn.Module):
        raise UsageError(f"watch() takes an nn.Module first, not a {type(model).__name__}")
    if isinstance(optimizer, list | tuple | dict):
        raise UsageError("watch() takes one optimizer: call it for each, with its own gradlog_dir")
    if not (hasattr(optimizer, "param_groups") and hasattr(optimizer, "step")):
        raise UsageError(
            f"a {type(optimizer).__name__} lacks param_groups or step(): give watch() the torch "
            "optimizer that it wraps"
        )
    if scaler is not None and not hasattr(scaler, "unscale_"):
        raise UsageError(f"scaler: must be a GradScaler, not a {type(scaler).__name__}")
    if asked := [key for key in _NEED_A_TRANSLATION_MODEL if getattr(checked, key)]:
        raise UsageError(f"{asked[0]}: watch() cannot do this; it needs OpenNMT-py or Eole")
    max_norm = _checked("max_grad_norm", number, max_grad_norm or 0)
    return Watcher(
        model, optimizer, scaler, max_norm, _checked("start_step", whole(1), start_step), checked
    )


class Watcher(ContextDecorator):
    """What `watch` returns. Its `log_*` methods add what only the loop knows."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        scaler: Any,
        max_norm: float,
        first_step: int,
        options: Options,
    ) -> None:
        self._optimizer = optimizer
        self._next_step = self._first_step = first_step
        self._losses: list[float] = []
        self._undo, self._pid = ExitStack(), os.getpid()
        self._is_active, self._is_in_block = options.active, False
        if not options.active:
            logger.warning(NOTHING_ON)
            # Only the clipping is still owed: an unopened recorder writes nothing.
            options = parse_options({"gradlog_on_nonfinite": "continue"})
        options = options.for_run(0, "gradlog")
        self._folder = Path(options.gradlog_dir).resolve()
        self._parameters = parameters = Parameters(model, partial(groups, model), optimizer, False)
        source = _source(model, optimizer, max_norm)
        self._recorder = Recorder(options, parameters, source, first_step, Ranks())
        self._close_predecessors()
        self._states = LoopStates(parameters, options) if options.log_hidden_states else None
        self._untrained, self._own_clipping = Untrained(parameters, first_step), OwnClipping()
        self._idle = IdleOptimizer(optimizer, parameters) if self._is_active else None
        self._sharing = Sharing(options.gradlog_dir) if self._is_active else None
        if self._sharing and self._sharing.is_first_rank:
            self._recorder.open(continues=lambda root: True)
        if self._is_active or max_norm > 0:
            stepping = Stepping(
                self._step, optimizer, scaler, max_norm, options.gradlog_on_nonfinite
            )
            self._undo.enter_context(stepping.attached())
            if self._idle:
                self._undo.enter_context(self._idle.attached())
            _watchers.append(self)
            atexit.register(self.close)
            self._arm()

    def log_loss(self, loss: Tensor | float) -> None:
        """Call before the step. With accumulation, its `loss` is the mean of these calls."""
        if self in _watchers:
            self._losses.append(_checked("log_loss", _scalar, loss))
            if self._idle:
                self._idle.on_loss()

    def log_batch(
        self,
        tokens: Sequence[Sequence[str]] | None = None,
        lengths: Sequence[int] | Tensor | None = None,
    ) -> None:
        """Call before a forward pass, to name the tokens of its rows and leave out their padding.

        Args:
            tokens: A list of strings for each row. Without `lengths`, it must hold no padding.
            lengths: The number of real tokens at the start of each row.
        """
        if tokens is None and lengths is None:
            raise UsageError("log_batch() needs tokens or lengths")
        if self._states and self._is_armed:
            self._states.tell(_checked("log_batch", _told, tokens, lengths))

    def log_validation(self, **metrics: Tensor | float) -> None:
        """Records scores such as `accuracy=0.91`, for the last finished step."""
        values = {name: _checked(name, _scalar, value) for name, value in metrics.items()}
        self._recorder.validated(self._next_step - 1, values)

    def close(self) -> None:
        """Ends the record, and leaves the model and the optimizer as they were."""
        if self in _watchers and os.getpid() == self._pid:
            if self._next_step > self._first_step:
                self._judge_untrained()
            if self._idle:
                self._idle.at_close()
            _watchers.remove(self)
            atexit.unregister(self.close)
            self._undo.close()
            self._arm()
            self._recorder.close()

    def __enter__(self) -> "Watcher":
        self._is_in_block = True
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = f"before step {self._next_step:,}" if self in _watchers else "closed"
        return f"<Watcher of {str(self._folder)!r}, {state}>"

    @contextmanager
    def _step(self, loss_scale: float | None, closure_loss: Any) -> Iterator[Step]:
        losses, self._losses = self._losses, []
        if not losses and isinstance(closure_loss, Tensor) and closure_loss.numel() == 1:
            losses = [_scalar(closure_loss)]
        row = StepRow(self._next_step, max(1, len(losses)), loss_scale=loss_scale or 1.0)
        row.site = "batch" if row.micro_batches == 1 else "accumulated"
        row.loss = sum(losses) / len(losses) if losses else math.nan
        row.learning_rate = float(self._optimizer.param_groups[0].get("lr") or 0.0)
        passes = Passes(loss_scale is not None, not all(map(math.isfinite, losses)))
        if self._states and self._is_armed:
            passes.sentences = partial(self._states.sentences, row.loss_scale)
        if self._idle:
            self._idle.on_step()
        self._settle_ranks()
        self._next_step += 1
        try:
            with self._recorder.step(row, passes) as step:
                if self._states:  # A closure's further evaluations give no states.
                    self._states.disarm()
                yield step
            if self._is_active and self._recorder.record.speaks:
                self._own_clipping.after_step(row, step.norms)
            if row.step == self._first_step + STILL_STEPS:
                self._judge_untrained()
        finally:
            self._losses.clear()
            self._arm()

    def _arm(self) -> None:
        """A rank that may yet turn out to write must be ready to."""
        recorder, step = self._recorder, self._next_step
        is_due = (
            recorder.schedule.due(step).states if self._sharing else recorder.wants_states(step)
        )
        self._is_armed = is_due and self in _watchers
        if self._states:
            self._states.disarm()
            if self._is_armed:
                self._states.arm()

    def _settle_ranks(self) -> None:
        if sharing := self._sharing:
            self._sharing, (ranks, writes) = None, sharing.settle()
            self._recorder.join(ranks, writes)
            if writes and not sharing.is_first_rank:
                self._recorder.open(continues=lambda root: True)

    def _judge_untrained(self) -> None:
        elsewhere = {id(p) for other in _watchers for p in other._parameters.held()}
        if self._is_active:
            self._recorder.record.report(self._untrained.findings(elsewhere))

    def _close_predecessors(self) -> None:
        """As when a loop calls `watch` for each epoch, or a notebook's cell is run again."""
        for other in [other for other in _watchers if not other._is_in_block]:
            has_run = other._next_step > other._first_step
            if other._optimizer is self._optimizer or (has_run and other._folder == self._folder):
                other.close()


def _source(model: nn.Module, optimizer: Optimizer, max_norm: float) -> Source:
    first = optimizer.param_groups[0]
    settings = {key: v for key, v in first.items() if isinstance(v, int | float | tuple)}
    config: dict[str, Any] = {
        "model": type(unwrapped(model)[1]).__name__,
        "optimizer": type(optimizer).__name__,
    }
    config |= settings | {"max_grad_norm": max_norm, "seed": torch.initial_seed()}
    return Source("watch", "PyTorch", {"torch": str(torch.__version__)}, config)


def _checked(name: str, convert: Callable[..., Any], *values: Any) -> Any:
    try:
        return convert(*values)
    except ValueError as error:
        raise UsageError(f"{name}: {error}") from None


def _scalar(value: Any) -> float:
    try:
        return float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError("must be one number") from None


def _told(tokens: Any, lengths: Any) -> Told:
    try:
        if tokens is not None and any(isinstance(row, str) for row in tokens):
            raise TypeError
        rows = None if tokens is None else [list(map(str, _as_list(row))) for row in tokens]
        sizes = list(map(len, rows or ())) if lengths is None else list(map(int, _as_list(lengths)))
    except (TypeError, ValueError):
        raise ValueError("tokens takes a list of strings per row, and lengths a number") from None
    if not sizes or min(sizes) < 0:
        raise ValueError("there must be a row, and no length under 0")
    if rows and (
        len(rows) != len(sizes) or any(len(r) < n for r, n in zip(rows, sizes, strict=True))
    ):
        raise ValueError("tokens and lengths do not fit each other")
    return Told(sizes, rows and [row[:size] for row, size in zip(rows, sizes, strict=True)])


def _as_list(values: Any) -> Any:
    return values.tolist() if isinstance(values, Tensor) else values
