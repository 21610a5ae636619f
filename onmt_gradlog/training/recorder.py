"""A run's recorder: all that lasts from one step to the next. It knows no trainer.

An adapter drives each step like this, with gradients that are free of loss scaling:

    with recorder.forward_hooks(step_number):
        ...                                     # the forward pass and the loss
    with recorder.step(row, passes) as step:    # reads `grad`, guards it and runs the edits
        if step.proceeds:
            step.clip(params, max_norm)
            step.consume()                      # reads `applied_grad`
            optimizer.step()
                                                # reads `update` and writes the step
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path

from ..capture.parameters import Parameters
from ..datatypes.launch_info import LaunchInfo
from ..datatypes.rows import StepRow
from ..datatypes.trainers import TrainerInfo
from ..diagnose.facts import EndOfRun, Validation
from ..diagnose.rule import RunContext
from ..edits.pipeline import Pipeline
from ..edits.spec import parse_edits
from ..errors import RunError, UsageError
from ..options import OPEN_ENDED_STEPS, Options
from ..store import findings, launches
from ..store.writer import RunWriter
from ..util.messages import logger
from ..util.ranks import Ranks
from .destination import Destination
from .diagnosis import Diagnosis
from .failure_boundary import FailureBoundary
from .forecast import Forecast
from .guard import Guard
from .measuring import Measuring
from .quantities import QUANTITIES
from .quantities.wiring_check import WiringCheck
from .quantity import Passes, Quantity, Setup
from .schedule import Schedule
from .selected_parameters import SelectedParameters
from .step import Step, StepTools


class Recorder:
    """Edits and the guard always work. Recording works from `open` until it fails, if ever."""

    def __init__(
        self,
        options: Options,
        parameters: Parameters,
        trainer: TrainerInfo,
        ranks: Ranks,
        first_step: int,
        last_step: int | None = None,
        never_used: Sequence[str] = (),
    ) -> None:
        """Checks the options against the model, and touches no file of the run.

        `never_used` holds globs of the parameters that the framework builds and leaves idle.
        """
        self.options = options
        self.parameters = parameters
        self.edits = _checked_edits(options, parameters, ranks)
        self.boundary = FailureBoundary()
        self.schedule = Schedule(options, first_step)
        self.last_step = last_step or first_step + OPEN_ENDED_STEPS - 1
        self._trainer = trainer
        self._destination = Destination(is_writer=ranks.rank == 0)
        self._run = RunContext(trainer, never_used)
        self._diagnosis = Diagnosis(self._run, self._destination, self.boundary)
        self._measuring = Measuring(self._destination, self.boundary)
        selected = SelectedParameters(parameters, options)
        if not selected.names:
            logger.warning("gradlog_exclude leaves no parameter: only groups are recorded")
        self.setup = Setup(options, parameters, selected, self.schedule, self._run.requests, ranks)
        for quantity in QUANTITIES:
            self.add(quantity(self.setup))
        self._wiring = WiringCheck(self.setup)
        self.add(self._wiring)
        self._tools = StepTools(
            parameters,
            ranks,
            self.setup.experiments,
            self.schedule,
            Guard(options.gradlog_on_nonfinite, options.gradlog_max_skips),
            self.edits,
            self._measuring,
            self._diagnosis,
            Forecast(self.setup, self._measuring.quantities, self.last_step),
            self._destination,
            self.boundary,
        )

    @property
    def is_writer(self) -> bool:
        return self._destination.is_writer

    @property
    def wiring(self) -> WiringCheck | None:
        """The check that looks into an adapter's real passes, on the rank that records."""
        return self._wiring if self._destination.is_recording else None

    def add(self, quantity: Quantity) -> None:
        """Records a quantity too, if its switch is on. An adapter adds those that only it has."""
        if quantity.switch is None or getattr(self.options, quantity.switch):
            self._measuring.quantities.append(quantity)

    def join(self, ranks: Ranks, is_writer: bool) -> None:
        """For an adapter that learns only at its first step which ranks step together."""
        self._tools.ranks = self.edits.ranks = self.setup.ranks = ranks
        self._destination.is_writer = is_writer

    def open(self, continues: Callable[[Path], bool], tensorboard_dir: str | None = None) -> None:
        """On the writing rank. `continues` says whether a run that is in the folder goes on."""
        options, first_step = self.options, self.schedule.first_step
        writer = RunWriter(
            options.gradlog_dir,
            first_step,
            self._about(),
            continues=continues,
            max_bytes=options.gradlog_max_gb * 1e9,
            tensorboard_dir=tensorboard_dir,
        )
        describe_parameters(self._run, self.parameters)
        try:
            self._diagnosis.start(findings.read(writer.earlier), _healthy_steps(writer.earlier))
        except RunError as error:
            writer.close()
            raise UsageError(
                f"gradlog_dir: {options.gradlog_dir} cannot be used: {error}"
            ) from error
        self._destination.open(writer)
        self._announce(writer)

    def forward_hooks(self, step: int) -> ExitStack:
        """Hooks the forward pass for the quantities that are due, until the result is closed."""
        hooks = ExitStack()
        self._measuring.hook_forward(step, self.schedule.due(step), hooks)
        return hooks

    def step(self, row: StepRow, passes: Passes) -> Step:
        self.boundary.attempt("new parameters", self._follow_parameters)
        return Step(self._tools, row, passes)

    def notice(self, step: int, event: object) -> None:
        """Tells the rules of something that only the adapter can see."""
        self._diagnosis.on_event(step, event)

    def validated(self, step: int, metrics: Mapping[str, float]) -> None:
        self.write("validation", lambda writer: writer.write_validation(step, metrics))
        self.boundary.attempt("past validations", lambda: self._run.validations.add(step, metrics))
        self.notice(step, Validation(metrics))

    def write(self, what: str, action: Callable[[RunWriter], object]) -> None:
        """Runs `action` on the writing rank. If it fails, a warning says that `what` was lost."""
        self.boundary.attempt(what, lambda: self._destination.write(action))

    def sync(self) -> None:
        self.write("files", lambda writer: writer.sync())

    def close(self) -> None:
        self.notice(self.last_step, EndOfRun())
        for quantity in self._measuring.quantities:
            self.boundary.attempt(quantity.name, quantity.close)
        self.sync()
        self.boundary.attempt("the end of the run", self._destination.close)

    def _follow_parameters(self) -> None:
        if self.parameters.refresh():
            self.edits.follow(self.parameters)
            self.setup.selected.refresh()
            describe_parameters(self._run, self.parameters)
            self._destination.write(lambda writer: writer.describe(self._about()))

    def _about(self) -> LaunchInfo:
        return launches.describe(self._trainer, self.options, self.parameters.inventory())

    def _announce(self, writer: RunWriter) -> None:
        logger.info(
            "gradlog records to %s, and for TensorBoard to %s", writer.root, writer.tensorboard_dir
        )
        for name, (_, *other_names) in self.parameters.aliases.items():
            if other_names:
                logger.info(
                    "gradlog records the shared %s once, as %s", ", ".join(other_names), name
                )
        self.edits.announce()
        for warning in self.options.idle_keys():
            logger.warning(warning)


def describe_parameters(run: RunContext, parameters: Parameters) -> None:
    """The rules see no tensor, so they get the names and the shapes."""
    run.shapes = {name: tuple(tensor.shape) for name, tensor in parameters.tensors.items()}
    run.trained = [name for name, tensor in parameters.optimized.items() if tensor.requires_grad]


def _checked_edits(options: Options, parameters: Parameters, ranks: Ranks) -> Pipeline:
    """Raises with every problem of the options that name parameters, and not only the first."""
    problems = parameters.unmatched("gradlog_include", options.gradlog_include)
    problems += parameters.unmatched("gradlog_exclude", options.gradlog_exclude)
    try:
        edits = Pipeline(parse_edits(options.gradlog_edits, parameters), ranks)
    except UsageError as error:
        problems.append(str(error))
    if problems:
        raise UsageError(*problems)
    return edits


def _healthy_steps(earlier: Sequence[launches.Launch]) -> Iterator[StepRow]:
    if earlier:
        from ..store.reader import read_table  # Only a resume needs pandas.

        rows = read_table(earlier, "steps", [field.name for field in fields(StepRow)])
        for row in rows[rows["skipped"] == 0].itertuples(index=False):
            yield StepRow(*row)
