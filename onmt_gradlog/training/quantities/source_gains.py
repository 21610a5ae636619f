"""Now and then, how much worse the lines of a batch get with a wrong source."""

import math

from numpy import ndarray

from ...analysis.micro_batch import MicroBatch
from ...analysis.wrong_sources import summed_losses, with_wrong_sources
from ...diagnose.facts import ControlGains, Missing, SourceGain, SourceGains
from ...diagnose.out_of_step import USES_SOURCE, Tally
from ...errors import CannotRun, DoesNotApply
from ...util.twin import Twin
from ..quantity import Outputs, Quantity, Setup, StepContext
from ..schedule import Due

# One forward pass costs about 40% of a step, so this keeps the checks under 1% of a run.
INTERVAL = 50


class SourceCheck(Quantity):
    """Keeps the latest batch on which the source helped, as a control that a rule can ask for."""

    name = "the checks with a wrong source"
    facts = (SourceGains,)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._control: MicroBatch | None = None
        self._next_step = setup.schedule.first_step + INTERVAL - 1

    def is_due(self, step: int, due: Due) -> bool:
        return step >= self._next_step

    def before_update(self, step: StepContext) -> Outputs:
        if not step.is_healthy:
            return
        self._next_step = step.row.step + INTERVAL
        found: object
        try:
            found = self._control_gains() or self._gains_of_step(step)
        except CannotRun as error:
            found = Missing.because(SourceGains, error)
        yield found

    def _control_gains(self) -> ControlGains | None:
        if ControlGains not in self.setup.requests or self._control is None:
            return None
        self.setup.requests.discard(ControlGains)
        self._next_step += INTERVAL  # This takes two passes.
        control, self._control = self._control, None
        with self.setup.experiments.twin(control) as twin:
            return ControlGains(_gains(twin, control, summed_losses(twin, control)))

    def _gains_of_step(self, step: StepContext) -> SourceGains:
        micro_batch = next(iter(step.passes.micro_batches), None)
        if micro_batch is None or not micro_batch.lines().source_tokens.all():
            raise DoesNotApply("the model was not seen to read a source")
        lines = micro_batch.lines()
        if len(lines) < 2:
            raise CannotRun("the batches had only one row")
        with self.setup.experiments.twin(micro_batch) as twin:
            gains = _gains(twin, micro_batch, lines.summed_losses)
        if Tally.of(one.gain for one in gains).share >= USES_SOURCE:
            self._control = micro_batch
        return SourceGains(gains)


def _gains(twin: Twin, micro_batch: MicroBatch, right_losses: ndarray) -> list[SourceGain]:
    lines = micro_batch.lines()
    wrong_losses = with_wrong_sources(twin, micro_batch)
    gains = ((wrong_losses - right_losses) / lines.tokens.clip(min=1)).tolist()
    return [
        SourceGain(origin, gain)
        for origin, gain in zip(lines.origins, gains, strict=True)
        if math.isfinite(gain)
    ]
