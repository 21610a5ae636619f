"""Once, at the start, what the model's predictions depend on."""

from ...analysis.wiring import check_wiring
from ...util.messages import describe_error, logger
from ..quantity import Outputs, Quantity, Setup, StepContext
from ..schedule import Due

# Batches are sorted by length, so the first may be of single words. A few more are looked at.
_STEPS, _FEWEST_TOKENS = 10, 3


class WiringCheck(Quantity):
    """Costs about as much as three steps."""

    name = "the checks of the model's wiring"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._steps_left = _STEPS

    def is_due(self, step: int, due: Due) -> bool:
        return self._steps_left > 0

    def before_update(self, step: StepContext) -> Outputs:
        self._steps_left -= 1
        if not (step.is_healthy and step.passes.micro_batches):
            return
        micro_batch = step.passes.micro_batches[0]
        lines = micro_batch.lines()
        # A count of 0 is an unknown one.
        is_short = 0 < lines.source_tokens.max(initial=0) < _FEWEST_TOKENS
        if not self._steps_left or (len(lines) > 1 and not is_short and micro_batch.can_run_again):
            self._steps_left = 0
            try:
                yield check_wiring(self.setup.parameters.model, micro_batch)
            except Exception as error:  # A user's own model need not run in eval mode at all.
                logger.info("gradlog cannot check this model's wiring (%s)", describe_error(error))
