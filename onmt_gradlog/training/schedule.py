"""Which steps are sampled."""

from typing import NamedTuple

from ..options import Options


class Due(NamedTuple):
    """What one step records about the parameters."""

    statistics: bool
    histograms: bool
    tensors: bool


class Schedule:
    """An interval N fires on multiples of N and on a launch's first step; 0 never does."""

    def __init__(self, options: Options, first_step: int) -> None:
        self._options = options
        self.first_step = first_step

    def parameters(self, step: int) -> Due:
        options = self._options
        return Due(
            self._fires(options.gradlog_every, step),
            self._fires(options.gradlog_histogram_every, step),
            self._fires(options.gradlog_tensor_every, step),
        )

    def states(self, step: int) -> bool:
        options = self._options
        return options.log_hidden_states and self._fires(options.gradlog_state_every, step)

    def count(self, interval: int | None, last_step: int) -> int:
        """How often `interval` fires in this launch, if it ends at `last_step`."""
        first = max(self.first_step, self._options.gradlog_start)
        last = min(last_step, self._options.gradlog_stop or last_step)
        if not interval or last < first:
            return 0
        off_beat = first == self.first_step and first % interval != 0
        return last // interval - (first - 1) // interval + off_beat

    def _fires(self, interval: int | None, step: int) -> bool:
        options = self._options
        if not interval or not options.gradlog_start <= step <= (options.gradlog_stop or step):
            return False
        return step % interval == 0 or step == self.first_step
