"""One optimizer step, from its gradients to its row."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from ..datatypes.rows import StepRow
from ..diagnose.evidence import Evidence, Witness
from ..errors import NonFiniteGradient
from ..measure.statistics import norms, summarize
from ..measure.summaries import Norms, Summaries
from .guard import Fault, Verdict
from .quantities.gradients import Gradients
from .quantity import Passes, Sample
from .schedule import Due

if TYPE_CHECKING:
    from .recorder import Recorder

_OVERVIEW = ("loss", "grad_norm", "learning_rate", "clip_factor")


class Step:
    """A context manager. The update belongs inside, and may go ahead only if `proceeds`."""

    def __init__(self, recorder: Recorder, row: StepRow, passes: Passes) -> None:
        self._recorder = recorder
        self._record = recorder.record
        self._row = row
        self._passes = passes
        self.proceeds = False
        self.norms: dict[str, float] = {}  # Of `grad`.

    def __enter__(self) -> Step:
        recorder = self._recorder
        self._sample = sample = self._read()
        self.norms = dict(zip(sample.gradients, sample.norms.values.tolist(), strict=True))
        fault = self._inspect()
        recorder.schedule.owed = sample.due if fault.overflow else Due()
        if fault.overflow:  # Its numbers say nothing of the model.
            sample.due, sample.summaries = Due(), None
        self._listeners = [quantity for quantity in recorder.quantities if quantity.is_due(sample)]
        self._emit("on_gradients")
        if not fault.hit:
            recorder.edits.stage_history(sample.gradients)
            fault = self._edit(sample.gradients) or fault
        self._judge(fault)
        self._emit("before_update")
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: Any) -> None:
        if failure is not None:
            return
        recorder, row = self._recorder, self._row
        if self._sample.is_healthy:
            recorder.guard.passed(row)
            recorder.edits.commit_history()
            if self._record.speaks:
                size = sum(gradient.numel() for gradient in self._sample.gradients.values())
                self._record.report(recorder.step_rules.after_step(row, size))
                rules = recorder.parameter_rules
                self._record.report(rules.after_step(row.step, self.norms, row.grad_norm))
        self._emit("after_update")
        self._finish()

    def clip(
        self,
        params: Iterable[Tensor],
        max_norm: float,
        *args: Any,
        using: Callable[..., Tensor] = clip_grad_norm_,
        **kwargs: Any,
    ) -> Tensor:
        """Clip as `using` does, and note its factor: its fp32 norm is not quite the true one."""
        params = list(params)
        norm = using(params, max_norm, *args, **kwargs)
        factor = float((max_norm / (norm + 1e-6)).clamp(max=1.0))
        if not factor >= self._row.clip_factor:  # Unlike min(), this keeps a NaN.
            self._row.clip_factor = factor
        if self._sample.ledger:
            self._sample.ledger.note((param.grad for param in params), factor)
        return norm

    def consume(self) -> None:
        """Call just before the optimizer, since some overwrite the gradients."""
        self._sample.gradients = self._recorder.parameters.gradients()
        self._emit("on_applied")

    def revisit(self) -> bool:
        """Guard and edit a closure's further evaluation. Whether the step may go on."""
        gradients = self._recorder.parameters.gradients()
        hit = self._agreed(_hit(gradients))
        self._judge(Fault(hit) if hit else self._edit(gradients) or Fault({}))
        return self.proceeds

    def _read(self) -> Sample:
        """One read of the gradients serves the guard and, if it is due, `grad` too."""
        recorder, step = self._recorder, self._row.step
        gradients, due = recorder.parameters.gradients(), recorder.schedule.due(step)
        tensors = list(gradients.values())
        summaries: Summaries | None = None

        def read_in_full(writer: object) -> None:
            nonlocal summaries
            parts = recorder.chosen.outline(gradients).parts if due.statistics else ()
            summaries = summarize(tensors, due.histograms, parts=parts)

        if recorder.options.log_gradients and (due.statistics or due.histograms):
            self._record.attempt(Gradients.name, read_in_full)
        found = summaries.norms if summaries else norms(tensors)
        next_due = recorder.schedule.due(step + 1)
        return Sample(self._row, due, next_due, self._passes, gradients, found, summaries)

    def _inspect(self) -> Fault:
        """The ranks' gradients are the same, but each has its own loss, and only one the rules."""
        recorder, row, sample = self._recorder, self._row, self._sample
        hit, spike = _hit(sample.gradients, sample.norms), None
        if not hit:
            row.grad_norm = sample.norms.total
            spike = recorder.step_rules.spike(row) if self._record.speaks and self.norms else None
        flags = bool(hit), self._passes.loss_is_bad, spike is not None
        is_hit, loss_is_bad, spiked = recorder.ranks.any(*flags, device=recorder.parameters.device)
        if is_hit:
            hit = next(filter(None, recorder.ranks.gather(hit)))
        elif spiked:
            evidence = self._replay(lambda witness: witness.shares(sample.gradients, row.grad_norm))
            if spike:
                found = recorder.step_rules.tell_spike(
                    row, spike, self.norms, evidence or Evidence()
                )
                self._record.report([found])
        return Fault(hit, is_hit and self._passes.is_scaled, loss_is_bad)

    def _replay(self, question: Callable[[Witness], Evidence]) -> Evidence | None:
        witness = self._passes.witness
        answers = self._recorder.ranks.gather(question(witness) if witness else None)
        return Evidence.of_all([own or Evidence() for own in answers]) if any(answers) else None

    def _edit(self, gradients: Mapping[str, Tensor]) -> Fault | None:
        edits = self._recorder.edits
        if edits.stages and (hit := self._agreed(_hit(edits.apply(self._row.step, gradients)))):
            return Fault(hit, edits=edits.touching(list(hit)))
        return None

    def _agreed(self, hit: dict[str, int]) -> dict[str, int]:
        return next(filter(None, self._recorder.ranks.gather(hit)), {})

    def _judge(self, fault: Fault) -> None:
        row, verdict, finding = self._row, Verdict.UPDATE, None
        if fault.hit or fault.loss_is_bad:
            # With a bad loss to explain, the scale would only add overflows of its own.
            scale = 1.0 if fault.loss_is_bad else row.loss_scale
            explain = partial(self._replay, lambda witness: witness.fault(scale))
            verdict, finding = self._recorder.guard.judge(row, fault, explain)
            self._record.report([finding] if finding else [])
        self.proceeds = verdict is Verdict.UPDATE
        row.skipped = not (self.proceeds and self.norms)
        self._sample.is_healthy = not (fault.hit or row.skipped)
        if verdict is Verdict.STOP:
            self._finish()
            name = finding.name if finding else next(iter(fault.hit))
            reason = "has a non-finite gradient" if name in fault.hit else "was the first to go bad"
            if finding and finding.rule == "scale_collapse":
                name, reason = "the loss scale", "has collapsed"
            raise NonFiniteGradient(f"stopped at step {row.step}: {name} {reason}")

    def _emit(self, event: str) -> None:
        self._listeners = [
            quantity
            for quantity in self._listeners
            if self._record.attempt(quantity.name, partial(getattr(quantity, event), self._sample))
        ]

    def _finish(self) -> None:
        row, sample = self._row, self._sample
        sample.gradients, sample.ledger = {}, None  # So that `zero_grad` can free them.
        for quantity in self._listeners:
            self._record.succeeded(quantity.name)
        self._record.report(sample.findings)
        shown = (*_OVERVIEW, *["loss_scale"] * self._passes.is_scaled)
        overview = {name: getattr(row, name) for name in shown} | sample.overview
        self._record.attempt("steps", lambda writer: writer.write_step(row, overview))


def _hit(gradients: Mapping[str, Tensor], known: Norms | None = None) -> dict[str, int]:
    counts = (known or norms(list(gradients.values()))).nonfinite.tolist()
    return {name: int(count) for name, count in zip(gradients, counts, strict=True) if count}
