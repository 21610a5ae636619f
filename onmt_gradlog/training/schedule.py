"""Which steps are sampled."""

from typing import NamedTuple

from ..options import Options


class Due(NamedTuple):
    """What one step records."""

    statistics: bool = False
    histograms: bool = False
    tensors: bool = False
    states: bool = False

    @property
    def parameters(self) -> bool:
        return self.statistics or self.histograms or self.tensors


class Schedule:
    """An interval N fires on multiples of N and on a launch's first step; 0 never does."""

    def __init__(self, options: Options, first_step: int) -> None:
        self._options = options
        self._intervals = (
            options.gradlog_every,
            options.gradlog_histogram_every,
            options.gradlog_tensor_every,
            options.gradlog_state_every if options.log_hidden_states else 0,
        )
        self.first_step = first_step
        # The sample of a step that a loss scaler skipped, which the next step takes.
        self.owed = Due()

    def due(self, step: int) -> Due:
        options = self._options
        if not options.gradlog_start <= step <= (options.gradlog_stop or step):
            return Due()
        return Due._make(
            owed or bool(interval and (step % interval == 0 or step == self.first_step))
            for interval, owed in zip(self._intervals, self.owed, strict=True)
        )

    def count(self, interval: int | None, last_step: int) -> int:
        """How often `interval` fires in this launch, if it ends at `last_step`."""
        first = max(self.first_step, self._options.gradlog_start)
        last = min(last_step, self._options.gradlog_stop or last_step)
        if not interval or last < first:
            return 0
        off_beat = first == self.first_step and first % interval != 0
        return last // interval - (first - 1) // interval + off_beat
