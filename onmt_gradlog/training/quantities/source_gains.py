"""Now and then, how much worse the lines of a batch get with a wrong source."""

import math

from numpy import ndarray

from ...analysis.micro_batch import MicroBatch
from ...analysis.wrong_sources import summed_losses, with_wrong_sources
from ...diagnose.facts import ControlGains, SourceGain, SourceGains
from ...diagnose.out_of_step import USES_SOURCE, Tally
from ..quantity import Outputs, Quantity, Setup, StepContext
from ..schedule import Due

# One forward pass costs about 40% of a step, so this keeps the checks under 1% of a run.
INTERVAL = 50


class SourceCheck(Quantity):
    """Keeps the latest batch on which the source helped, as a control that a rule can ask for."""

    name = "the checks with a wrong source"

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
        model, requests = self.setup.parameters.model, self.setup.requests
        if ControlGains in requests and self._control:
            requests.discard(ControlGains)
            self._next_step += INTERVAL  # This takes two passes.
            control, self._control = self._control, None
            yield ControlGains(self._gains(control, summed_losses(model, control)))
            return
        for micro_batch in step.passes.micro_batches[:1]:
            lines = micro_batch.lines()
            if len(lines) > 1 and lines.source_tokens.all() and micro_batch.can_run_again:
                gains = self._gains(micro_batch, lines.summed_losses)
                if Tally.of(one.gain for one in gains).share >= USES_SOURCE:
                    self._control = micro_batch
                yield SourceGains(gains)

    def _gains(self, micro_batch: MicroBatch, right_losses: ndarray) -> list[SourceGain]:
        lines = micro_batch.lines()
        wrong_losses = with_wrong_sources(self.setup.parameters.model, micro_batch)
        gains = ((wrong_losses - right_losses) / lines.tokens.clip(min=1)).tolist()
        return [
            SourceGain(origin, gain)
            for origin, gain in zip(lines.origins, gains, strict=True)
            if math.isfinite(gain)
        ]
