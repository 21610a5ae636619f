"""One optimizer step, from start to end. It knows nothing of OpenNMT.

A seam drives each step like this, with gradients that are free of loss scaling:

    if recorder.begin(row):          # reads `grad`, guards it and runs the edits
        recorder.clip(params, max_norm)
        recorder.consume()           # reads `applied_grad`
        optimizer.step()
    recorder.end()                   # reads `update` and writes the step's row
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from .announce import about_launch, log_destination
from ..capture.clipping import ClipLedger
from ..capture.parameters import Parameters
from ..diagnose.step_rules import GradientRules
from .guard import Explain, Fault, Guard, Verdict
from ..diagnose.sample_rules import SampleRules
from ..edits.pipeline import Pipeline
from ..edits.spec import parse_edits
from ..errors import NonFiniteGradient, UsageError
from ..measure.parameters import Extra
from ..measure.states import StatePool
from ..measure.statistics import Norm, norms, total_norm
from ..util.messages import logger
from ..options import Options
from ..util.ranks import Peers
from ..records.rows import STATE_KINDS, Finding, FlowRow, Sentence, StepRow
from .quantities.parameters import Sampler, select
from .schedule import Schedule
from ..store.writer import RunWriter


@dataclass
class _Step:
    """What is known of the step in progress."""

    row: StepRow
    norms: dict[str, float] = field(default_factory=dict)
    fault: Fault | None = None
    ledger: ClipLedger | None = None  # Kept where it could save `applied_grad` a second pass.


class Recorder:
    """Edits and the guard always work. Recording works from `open` until it fails, if ever."""

    def __init__(
        self, options: Options, parameters: Parameters, first_step: int, peers: Peers
    ) -> None:
        """Checks the options against the model, and touches no file of the run."""
        problems = parameters.unmatched("gradlog_include", options.gradlog_include)
        problems += parameters.unmatched("gradlog_exclude", options.gradlog_exclude)
        if not problems and not select(parameters, options):
            logger.warning("gradlog_exclude leaves no parameter: only groups are recorded")
        try:
            self.edits = Pipeline(parse_edits(options.gradlog_edits, parameters), peers)
        except UsageError as error:
            problems.append(str(error))
        if problems:
            raise UsageError(*problems)
        self.options = options
        self.parameters = parameters
        self.schedule = Schedule(options, first_step)
        self._speaks = peers.rank == 0
        self._guard = Guard(options.gradlog_on_nonfinite, options.gradlog_max_skips)
        self._gradient_rules = GradientRules(parameters)
        self._sample_rules = SampleRules()
        self._known_findings: set[tuple[str, str]] = set()
        self._writer: RunWriter | None = None
        self._sampler: Sampler | None = None
        self._now = _Step(StepRow(first_step))

    def open(self, command: str, tensorboard_dir: str | None = None) -> None:
        options, first_step = self.options, self.schedule.first_step
        self._writer = RunWriter(
            options.gradlog_dir,
            first_step,
            about_launch(command, self.parameters, options),
            new_run=first_step == 1,
            max_bytes=options.gradlog_max_gb * 1e9,
            tensorboard_dir=tensorboard_dir,
        )
        self._sampler = Sampler(self.parameters, options, self.schedule, self._writer)
        self._known_findings = {(old.rule, old.name) for old in self._writer.earlier_findings}
        log_destination(self._writer, self.parameters)
        self.edits.announce()
        for warning in options.idle_keys():
            logger.warning(warning)
        self.report(self._gradient_rules.at_start(first_step))

    def close(self) -> None:
        self.report(self._gradient_rules.at_end())
        self.sync()
        self._stop_recording()

    @property
    def recording(self) -> bool:
        return self._writer is not None

    @contextmanager
    def failsafe(self) -> Iterator[None]:
        """Whatever goes wrong in the block costs the record, and never the run."""
        try:
            yield
        except Exception as error:
            if self.recording:
                logger.warning(
                    "gradlog has stopped recording (%s: %s). Training goes on, with its edits and "
                    "its check for non-finite gradients; what is recorded so far stays readable",
                    type(error).__name__,
                    error,
                )
            logger.debug("gradlog's failure", exc_info=True)
            self._stop_recording()

    def begin(self, row: StepRow, scaled: bool = False, explain: Explain | None = None) -> bool:
        """Whether the update may go ahead. `scaled` says that a loss scaler is at work."""
        now = self._now = _Step(row)
        gradients, reading = self.parameters.gradients(), None
        with self.failsafe():
            if self._sampler:
                reading = self._sampler.see_gradients(row.step, gradients)
        if reading:
            found = {name: Norm(s.norm, s.nonfinite) for name, s in reading.summaries.items()}
        else:
            found = norms(gradients)
        now.norms = {name: norm.value for name, norm in found.items()}
        if hit := _hit(found):
            now.fault = Fault(hit, overflow=scaled)
        else:
            row.grad_norm = total_norm(now.norms.values())
            self.edits.stage_history(gradients)
            now.fault = self._edit(gradients)
        proceed = self._judge(explain)
        row.skipped = not (proceed and gradients)
        with self.failsafe():
            if self._sampler:
                self._sampler.see_weights()
                if reading and not (now.fault or self.edits.stages):
                    now.ledger = ClipLedger(gradients)
        return proceed

    def revisit(self) -> bool:
        """Guard and edit a closure's further evaluation. Whether the step may go on."""
        gradients = self.parameters.gradients()
        self._now.fault = Fault(hit) if (hit := _hit(norms(gradients))) else self._edit(gradients)
        self._now.row.skipped = not self._judge(explain=None)
        return not self._now.row.skipped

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
        if not factor >= self._now.row.clip_factor:  # Unlike min(), this keeps a NaN.
            self._now.row.clip_factor = factor
        if self._now.ledger:
            self._now.ledger.note((param.grad for param in params), factor)
        return norm

    def consume(self) -> None:
        """Call just before the optimizer, since some overwrite the gradients."""
        with self.failsafe():
            if self._sampler:
                ledger, gradients = self._now.ledger, self.parameters.gradients()
                self._sampler.see_applied(
                    gradients, ledger.common_factor(gradients) if ledger else None
                )

    def end(self) -> None:
        row, healthy = self._now.row, not (self._now.fault or self._now.row.skipped)
        self._now.ledger = None  # It holds the gradients, which `zero_grad` is about to free.
        if healthy:
            self._guard.passed(row.step, row.grad_norm)
            self.edits.commit_history()
        with self.failsafe():
            if healthy and self._speaks:
                self.report(self._gradient_rules.after_step(row, self._now.norms))
            ratios = self._sampler.see_updates() if self._sampler else {}
            if healthy and ratios:
                self._judge_updates(ratios)
            if self._writer:
                self._writer.write_step(row)

    def add_sentences(
        self, step: int, source: str, sentences: Sequence[Sentence], flow: Sequence[FlowRow] = ()
    ) -> None:
        """Call inside `failsafe`, before the step's `end`."""
        if self._writer and sentences:
            pool = StatePool()
            pool.add(sentences)
            measurement = pool.measurement()
            self._writer.write_sentences(step, source, sentences)
            self._writer.write_measurement(step, STATE_KINDS[source], measurement)
            if flow:
                self._writer.write_flow(step, flow)
            if source == "batch":
                self.report(self._sample_rules.after_states(step, measurement.scalars, sentences))

    def report(self, findings: Iterable[Finding]) -> None:
        """Log and store each finding, unless this run has already told of that same state."""
        for finding in findings if self._speaks else ():
            key = finding.rule, finding.name
            if key in self._known_findings and finding.rule not in ("nonfinite", "spike"):
                continue
            self._known_findings.add(key)
            logger.warning("gradlog finding: %s", finding)
            with self.failsafe():
                if self._writer:
                    self._writer.write_finding(finding)

    def sync(self) -> None:
        with self.failsafe():
            if self._writer:
                self._writer.sync()

    def _edit(self, gradients: Mapping[str, Tensor]) -> Fault | None:
        if not self.edits.stages:
            return None
        hit = _hit(norms(self.edits.apply(self._now.row.step, gradients)))
        return Fault(hit, edits=self.edits.touching(list(hit))) if hit else None

    def _judge(self, explain: Explain | None) -> bool:
        if self._now.fault is None:
            return True
        row = self._now.row
        verdict, finding = self._guard.judge(row.step, self._now.fault, explain)
        self.report([finding] if finding else [])
        if verdict is Verdict.STOP:
            row.skipped = True
            with self.failsafe():
                if self._writer:
                    self._writer.write_step(row)
            first = next(iter(self._now.fault.hit))
            raise NonFiniteGradient(
                f"stopped at step {row.step}: {first} has a non-finite gradient"
            )
        return verdict is Verdict.UPDATE

    def _judge_updates(self, ratios: Extra) -> None:
        tensors = self.parameters.tensors
        matrices = {
            name: ratio
            for (level, name), ratio in ratios.items()
            if level == "parameter" and tensors[name].dim() > 1
        }
        whole = ratios.get(("group", "model"), math.nan)
        self.report(self._sample_rules.after_update(self._now.row.step, matrices, whole))

    def _stop_recording(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = self._sampler = None


def _hit(found: Mapping[str, Norm]) -> dict[str, int]:
    return {name: norm.nonfinite for name, norm in found.items() if norm.nonfinite}
