"""A run's recorder: what lasts from one step to the next. It knows no framework.

An adapter drives each step like this, with gradients that are free of loss scaling:

    with recorder.step(row, passes) as step:    # reads `grad`, guards it and runs the edits
        if step.proceeds:
            step.clip(params, max_norm)
            step.consume()                      # reads `applied_grad`
            optimizer.step()
                                                # reads `update` and writes the step's row
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..capture.parameters import Parameters
from ..datatypes.rows import StepRow
from ..diagnose.advice import Advice
from ..diagnose.parameter_rules import ParameterRules
from ..diagnose.step_rules import StepRules
from ..edits.pipeline import Pipeline
from ..edits.spec import parse_edits
from ..errors import RunError, UsageError
from ..options import Options
from ..store import launches
from ..store.writer import RunWriter
from ..util.messages import logger
from ..util.ranks import Ranks
from .failure_boundary import Record
from .forecast import log_destination
from .guard import Guard
from .quantities.cosines import GradientCopy
from .quantities.gradients import Gradients
from .quantities.hidden_states import Sentences
from .quantities.lines import Origins
from .quantities.updates import Updates
from .quantity import Passes, Quantity
from .schedule import Schedule
from .selected_parameters import Chosen
from .step import Step


class Recorder:
    """Edits and the guard always work. Recording works from `open` until it fails, if ever."""

    def __init__(
        self,
        options: Options,
        parameters: Parameters,
        source: launches.Source,
        first_step: int,
        ranks: Ranks,
        never_used: Iterable[str] = (),
    ) -> None:
        """Checks the options against the model, and touches no file of the run."""
        problems = parameters.unmatched("gradlog_include", options.gradlog_include)
        problems += parameters.unmatched("gradlog_exclude", options.gradlog_exclude)
        self.chosen = Chosen(parameters, options)
        if not problems and not self.chosen.names:
            logger.warning("gradlog_exclude leaves no parameter: only groups are recorded")
        try:
            self.edits = Pipeline(parse_edits(options.gradlog_edits, parameters), ranks)
        except UsageError as error:
            problems.append(str(error))
        if problems:
            raise UsageError(*problems)
        self.options = options
        self.parameters = parameters
        self.ranks = ranks
        self.schedule = Schedule(options, first_step)
        self.record = Record(speaks=ranks.rank == 0)
        self.quantities: list[Quantity] = []
        self._source = source
        self._advice = advice = Advice(source.config)
        self.guard = Guard(options.gradlog_on_nonfinite, options.gradlog_max_skips, advice)
        self.step_rules = StepRules(advice)
        self.parameter_rules = ParameterRules(parameters, advice, source.framework, never_used)

    def open(
        self,
        continues: Callable[[Path], bool],
        tensorboard_dir: str | None = None,
        more: Sequence[Quantity] = (),
    ) -> None:
        """`continues` is asked about a run that is already in the folder, if this is a resume."""
        options, first_step = self.options, self.schedule.first_step
        writer = RunWriter(
            options.gradlog_dir,
            first_step,
            self._about(),
            continues=lambda root: first_step > 1 and continues(root),
            max_bytes=options.gradlog_max_gb * 1e9,
            tensorboard_dir=tensorboard_dir,
        )
        try:
            self._take_over(writer)
        except RunError as error:
            self.record.close()
            raise UsageError(
                f"gradlog_dir: {options.gradlog_dir} cannot be used: {error}"
            ) from error
        copy = GradientCopy(options, self.chosen)
        self.quantities = [
            Origins(),
            *[Gradients(self.chosen, copy, bool(self.edits.stages))] * options.log_gradients,
            *[copy] * options.gradlog_cosines,
            *[Updates(self.chosen, copy, self._advice)] * options.log_updates,
            *[Sentences(self.parameters, self._advice)] * options.log_hidden_states,
            *more,
        ]
        log_destination(writer, self.parameters)
        self.edits.announce()
        for warning in options.idle_keys():
            logger.warning(warning)

    def step(self, row: StepRow, passes: Passes) -> Step:
        if self.parameters.refresh():
            self.chosen.refresh()
            self.edits.follow(self.parameters)
            self.record.attempt("parameters", lambda writer: writer.describe(self._about()))
        return Step(self, row, passes)

    def join(self, ranks: Ranks, speaks: bool) -> None:
        """For an adapter that learns only at its first step which ranks step together."""
        self.ranks = self.edits.ranks = ranks
        self.record.speaks = speaks

    def wants_states(self, step: int) -> bool:
        record = self.record
        is_recording = record.writer is not None and Sentences.name not in record.given_up
        return is_recording and self.schedule.due(step).states

    def validated(self, step: int, metrics: Mapping[str, float]) -> None:
        self.record.attempt("validation", lambda writer: writer.write_validation(step, metrics))

    def close(self) -> None:
        self.record.report(self.parameter_rules.at_end())
        self.record.sync()
        self.record.close()

    def _about(self) -> dict[str, Any]:
        return launches.describe(self._source, self.options, self.parameters.inventory())

    def _take_over(self, writer: RunWriter) -> None:
        """The rules go on from the steps that are recorded."""
        for finding in self.record.open(writer):
            if finding.rule == "spike":
                self.step_rules.rest_after(finding.step)
        if writer.earlier:
            from ..store.reader import read_table  # Only a resume has need of pandas.

            rows = read_table(writer.earlier, "steps", [field.name for field in fields(StepRow)])
            for row in rows[rows["skipped"] == 0].itertuples(index=False):
                self.step_rules.remember(StepRow(*row))
