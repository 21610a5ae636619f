"""Stands in at a few points of the trainer's work on some batches, which it does itself.

That work holds one optimizer step, or one per chunk under `truncated_decoder`. Standing in for
`optim.step` covers every call site of it, in any release or fork.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..analysis.evaluation import give_log_probs
from ..analysis.isolation import autocast_state, random_state
from ..analysis.replay import Pass, Replay
from ..capture.state_capture import StateCapture
from ..datatypes.rows import Finding, StepRow
from ..datatypes.states import Origin, Sentence
from ..errors import NonFiniteGradient
from ..training.quantity import Passes
from ..training.step import Step
from ..util.autocast import without_autocast_cache
from ..util.shadow import shadow

if TYPE_CHECKING:
    from .session import Session


@dataclass
class _Seen:
    """One call of the model. The trainer counts it only if it does not run out of memory."""

    call: Pass
    source: Tensor
    capture: StateCapture | None = None
    size: int = 0  # The sentences that `capture` keeps.
    log_probs: Tensor | None = None
    reached_backward: bool = False
    is_counted: bool = False


class Accumulation:
    def __init__(
        self, session: Session, batches: Sequence[Any], normalization: float, stats: Any, site: str
    ) -> None:
        self._session = session
        self._host = host = session.host
        self._recorder = session.recorder
        self._batches = batches
        self._normalization = float(normalization)
        self._stats = stats
        self._site = site
        self._plain_forward, self._plain_update = host.model.forward, stats.update
        self._plain_backward, self._plain_step = host.optim.backward, host.optim.step
        self._batch, self._chunk = -1, 0
        self._seen: list[_Seen] = []
        self._loss, self._tokens = 0.0, 0

    @contextmanager
    def attached(self) -> Iterator[None]:
        with (
            shadow(self._host.model, forward=self._forward),
            shadow(self._stats, update=self._counted),
            shadow(self._host.optim, backward=self._backward, step=self._step),
        ):
            yield
        self._report_dropped(stepped=False)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._host.model
        if not (model.training and torch.is_grad_enabled() and args):
            return self._plain_forward(*args, **kwargs)
        continues, last = bool(kwargs.get("bptt")), self._seen[-1] if self._seen else None
        if last and last.source is args[0] and not (last.is_counted or continues):
            return self._plain_forward(*args, **kwargs)  # A fork's second look at one batch.

        self._chunk = self._chunk + 1 if continues else 0
        self._batch = min(self._batch + (not continues), len(self._batches) - 1)
        native, device = self._batches[self._batch], self._recorder.parameters.device
        call = Pass(
            native,
            partial(self._host.batch, native, args, kwargs, self._chunk),
            partial(self._host.origins, native),
            dict(model.decoder.state) if continues else {},
            random_state(device),
            autocast_state(device),
        )
        seen = _Seen(call, args[0], self._new_capture())
        self._seen.append(seen)
        with seen.capture.attached() if seen.capture else nullcontext():
            outputs = self._plain_forward(*args, **kwargs)
        if seen.capture and (adapter := self._session.adapter):
            with seen.capture.tape.guarded(), torch.no_grad(), without_autocast_cache():
                batch, wanted = call.batch(), seen.capture.tape.sentences
                seen.size = len(batch.src[:wanted])
                seen.log_probs = adapter.predict(batch, outputs, wanted).log_probs[:wanted]
        return outputs

    def _new_capture(self) -> StateCapture | None:
        selection, limit = self._session.selection, self._recorder.options.gradlog_sentences
        if selection is None or not self._recorder.wants_states(self._host.optim.training_step):
            return None
        wanted = limit and limit - sum(seen.size for seen in self._seen if seen.is_counted)
        return None if wanted == 0 else StateCapture(selection, wanted)

    def _backward(self, *args: Any, **kwargs: Any) -> Any:
        if self._seen:
            self._seen[-1].reached_backward = True
        return self._plain_backward(*args, **kwargs)

    def _counted(self, batch_stats: Any, *args: Any, **kwargs: Any) -> Any:
        self._loss += float(batch_stats.loss)
        self._tokens += int(self._host.tokens(batch_stats))
        if self._seen:
            self._seen[-1].is_counted = True
        return self._plain_update(batch_stats, *args, **kwargs)

    def _step(self, *args: Any, **kwargs: Any) -> Any:
        optim = self._host.optim
        scaler = optim._scaler if optim._scaler and optim._scaler.is_enabled() else None
        row = StepRow(
            step=optim.training_step,
            micro_batches=len(self._batches),
            site=self._site,
            loss=self._loss / self._tokens if self._tokens else math.nan,
            tokens=self._tokens,
            normalization=self._normalization,
            learning_rate=float(optim.learning_rate()),
            loss_scale=scaler.get_scale() if scaler else 1.0,
        )
        self._report_dropped(stepped=True)
        passes = self._passes(row, is_scaled=scaler is not None)
        self._seen, self._loss, self._tokens = [], 0.0, 0
        with ExitStack() as stand_ins:
            # Probes and replays are no passes of the step.
            stand_ins.enter_context(shadow(self._host.model, forward=self._plain_forward))
            if scaler:  # Unscale a little earlier than the trainer, whose second call would raise.
                scaler.unscale_(optim._optimizer)
                stand_ins.enter_context(shadow(scaler, unscale_=_do_nothing))
            try:
                with self._recorder.step(row, passes) as step, self._inside(step):
                    return self._plain_step(*args, **kwargs)
            except NonFiniteGradient as error:
                news = self._session.checkpointing.save_last_finite(row.step - 1)
                raise NonFiniteGradient(f"{error}{news}") from None

    def _passes(self, row: StepRow, is_scaled: bool) -> Passes:
        counted = [seen for seen in self._seen if seen.is_counted]
        calls, adapter = [seen.call for seen in counted], self._session.adapter
        divisor = self._normalization * self._host.rank_divisor
        if row.step == self._recorder.schedule.first_step:
            self._recorder.record.attempt("its size", lambda _: self._log_size(calls))
        return Passes(
            is_scaled,
            loss_is_bad=not math.isfinite(self._loss),
            sentences=lambda: [
                s for seen in counted for s in self._sentences(seen, row.loss_scale)
            ],
            origins=partial(self._origins, calls),
            witness=Replay(adapter, self._recorder.parameters, calls, divisor) if adapter else None,
        )

    def _log_size(self, calls: Sequence[Pass]) -> None:
        adapter = self._session.adapter if self._session.selection else None
        batches = [adapter.vocabulary.sentences(call.batch()) for call in calls] if adapter else []
        self._session.log_size([sentence for batch in batches for sentence in batch])

    def _sentences(self, seen: _Seen, loss_scale: float) -> list[Sentence]:
        if seen.capture is None or self._session.adapter is None:
            return []
        batch = seen.call.batch()
        sentences = self._session.adapter.vocabulary.sentences(batch, seen.capture.tape.sentences)
        seen.capture.finish(sentences, batch.gold.shape[1], loss_scale)
        if seen.log_probs is not None:
            give_log_probs(sentences, seen.log_probs)
        for sentence, origin in zip(sentences, seen.call.origins() or (), strict=False):
            sentence.origin = origin
        return sentences

    def _origins(self, calls: Sequence[Pass]) -> list[Origin]:
        # The chunks of a batch are the same sentences.
        once = {id(call.native): call for call in calls}.values()
        return [origin for call in once for origin in call.origins() or ()]

    @contextmanager
    def _inside(self, step: Step) -> Iterator[None]:
        """A skipped step still runs, for the schedule and the scaler, but moves nothing."""
        optim = self._host.optim
        inner, plain_step = optim._optimizer, optim._optimizer.step

        def consume_and_step(*args: Any, **kwargs: Any) -> Any:
            step.consume()
            return plain_step(*args, **kwargs)

        with ExitStack() as stand_ins:
            stand_ins.enter_context(
                shadow(inner, step=consume_and_step if step.proceeds else _do_nothing)
            )
            kind: type = type(optim)
            for module in _clipping_modules(kind):
                clip = partial(step.clip, using=module.clip_grad_norm_)
                stand_ins.enter_context(
                    shadow(module, clip_grad_norm_=clip if step.proceeds else _no_norm)
                )
            yield

    def _report_dropped(self, stepped: bool) -> None:
        if not (dropped := [seen for seen in self._seen if not seen.is_counted]):
            return
        if not stepped:
            result = "and so made no update from any of them."
        elif any(seen.reached_backward for seen in dropped):
            result = (
                "during the backward pass. What that pass had reached by then still counts, so "
                "this step applied a partial gradient, mostly to the upper layers."
            )
        else:
            result = "before the backward pass, so they taught nothing."
        message = (
            f"{self._host.source.framework} ran out of memory and dropped {len(dropped)} of this "
            f"step's {len(self._batches)} batches {result} Lower batch_size and raise "
            "accum_count, or remove long sentences with filtertoolong."
        )
        name = "backward" if stepped and any(seen.reached_backward for seen in dropped) else "batch"
        step = self._host.optim.training_step
        self._recorder.record.report([Finding("batch_dropped", step, name, message)])


@cache
def _clipping_modules(optimizer_type: type) -> list[Any]:
    modules = {sys.modules.get(cls.__module__) for cls in optimizer_type.__mro__}
    return [module for module in modules if hasattr(module, "clip_grad_norm_")]


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _no_norm(*args: Any, **kwargs: Any) -> Tensor:
    return torch.tensor(math.nan)
