"""Stands in at a few points of one `_gradient_accumulation` call, which OpenNMT runs itself.

That call holds one optimizer step, or one per chunk under `truncated_decoder`. Standing in
for `optim.step` covers every call site of it, in any release or fork.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from ..analysis.isolation import random_state
from ..capture.sentences import StateCapture
from ..errors import NonFiniteGradient
from ..records.rows import Finding, StepRow
from ..util.shadow import shadow
from ..analysis.replay import Pass, explain
from .session import Session


class Accumulation:
    def __init__(
        self,
        trainer: Any,
        session: Session,
        batches: Sequence[Any],
        normalization: float,
        stats: Any,
    ) -> None:
        self._trainer = trainer
        self._session = session
        self._recorder = session.recorder
        self._batches = batches
        self._normalization = float(normalization)
        self._stats = stats
        self._plain_forward = trainer.model.forward
        self._plain_update = stats.update
        self._plain_step = trainer.optim.step
        self._chunk = 0
        self._clear()

    def _clear(self) -> None:
        self._passes: list[Pass] = []
        self._captures: list[StateCapture] = []
        # The pass whose backward has not finished yet.
        self._pending: tuple[Pass, StateCapture | None] | None = None
        self._loss, self._tokens, self._dropped = 0.0, 0, 0

    @contextmanager
    def attached(self) -> Iterator[None]:
        with (
            shadow(self._trainer.model, forward=self._forward),
            shadow(self._stats, update=self._backward_done),
            shadow(self._trainer.optim, step=self._step),
        ):
            yield

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        model, recorder = self._trainer.model, self._recorder
        if not (model.training and torch.is_grad_enabled() and args):
            return self._plain_forward(*args, **kwargs)
        continues = bool(kwargs.get("bptt"))
        if self._pending and self._pending[0].args[0] is args[0] and not continues:
            return self._plain_forward(*args, **kwargs)  # A fork's second look at one batch.
        self._dropped += self._pending is not None

        self._chunk = self._chunk + 1 if continues else 0
        state = dict(model.decoder.state) if continues else {}
        rewind = random_state(next(model.parameters()).device)
        capture = None
        with recorder.failsafe():
            if self._session.states and self._is_state_step():
                taken = sum(len(earlier) for earlier in self._captures)
                capture = self._session.states.start(args, taken)
        self._pending = Pass(args, kwargs, self._chunk, state, rewind), capture
        with nullcontext() if capture is None else capture.attached():
            return self._plain_forward(*args, **kwargs)

    def _backward_done(self, batch_stats: Any, *args: Any, **kwargs: Any) -> Any:
        """OpenNMT counts a batch after its backward pass, and never one that ran out of memory."""
        self._loss += float(batch_stats.loss)
        self._tokens += int(batch_stats.n_words)
        if self._pending:
            finished, capture = self._pending
            self._passes.append(finished)
            self._captures += [] if capture is None else [capture]
            self._pending = None
        return self._plain_update(batch_stats, *args, **kwargs)

    def _step(self, *args: Any, **kwargs: Any) -> Any:
        trainer, recorder, optim = self._trainer, self._recorder, self._trainer.optim
        scaler = optim._scaler if optim.amp and optim._scaler.is_enabled() else None
        row = StepRow(
            step=optim.training_step,
            micro_batches=len(self._batches),
            site="batch" if trainer.accum_count == 1 else "accumulated",
            loss=self._loss / self._tokens if self._tokens else float("nan"),
            tokens=self._tokens,
            normalization=self._normalization,
            learning_rate=float(optim.learning_rate()),
            loss_scale=scaler.get_scale() if scaler else 1.0,
        )
        self._report_dropped(row.step)
        self._record_states(row)
        with ExitStack() as stand_ins:
            if scaler:  # Unscale a little earlier than OpenNMT, whose second call would raise.
                scaler.unscale_(optim._optimizer)
                stand_ins.enter_context(shadow(scaler, unscale_=_do_nothing))
            session = self._session
            replay = partial(
                explain, trainer, session.vocabs, session.peers, row, self._batches, self._passes
            )
            try:
                proceed = recorder.begin(row, scaler is not None, replay)
            except NonFiniteGradient as error:
                raise session.stopped(error, row.step) from None
            stand_ins.enter_context(self._inside_step(proceed))
            result = self._plain_step(*args, **kwargs)
        recorder.end()
        self._clear()
        return result

    @contextmanager
    def _inside_step(self, proceed: bool) -> Iterator[None]:
        """A skipped step still runs, for the schedule and the scaler, but moves nothing."""
        optim = self._trainer.optim
        inner, plain_step = optim._optimizer, optim._optimizer.step

        def consume_and_step(*args: Any, **kwargs: Any) -> Any:
            self._recorder.consume()
            return plain_step(*args, **kwargs)

        with ExitStack() as stand_ins:
            stand_ins.enter_context(
                shadow(inner, step=consume_and_step if proceed else _do_nothing)
            )
            for module in {sys.modules.get(cls.__module__) for cls in type(optim).__mro__}:
                if plain_clip := getattr(module, "clip_grad_norm_", None):
                    clip = partial(self._recorder.clip, using=plain_clip) if proceed else _no_norm
                    stand_ins.enter_context(shadow(module, clip_grad_norm_=clip))
            yield

    def _is_state_step(self) -> bool:
        step = self._trainer.optim.training_step
        return self._recorder.recording and self._recorder.schedule.states(step)

    def _record_states(self, row: StepRow) -> None:
        with self._recorder.failsafe():
            if self._session.states and self._is_state_step():
                sentences = [
                    s for capture in self._captures for s in capture.finish(row.loss_scale)
                ]
                self._captures.clear()
                self._recorder.add_sentences(row.step, "batch", sentences)
                self._session.states.record_probes(row.step, self._recorder)

    def _report_dropped(self, step: int) -> None:
        if dropped := self._dropped + (self._pending is not None):
            message = (
                f"OpenNMT ran out of memory and dropped {dropped} of this step's "
                f"{len(self._batches)} batches, so they taught nothing. Lower batch_size "
                "and raise accum_count, or remove long sentences with filtertoolong."
            )
            self._recorder.report([Finding("batch_dropped", step, "batch", message)])


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _no_norm(*args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.tensor(float("nan"))
