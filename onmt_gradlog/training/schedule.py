"""Which steps are sampled."""

from typing import Literal, NamedTuple

from ..options import Options

Interval = Literal["statistics", "histograms", "tensors", "states"]


class Due(NamedTuple):
    """For each interval, whether it fires at one step."""

    statistics: bool = False
    histograms: bool = False
    tensors: bool = False
    states: bool = False


class Schedule:
    """An interval N fires on multiples of N and on a launch's first step. 0 never fires."""

    def __init__(self, options: Options, first_step: int) -> None:
        self.first_step = first_step
        self._options = options
        self._lengths = {
            "statistics": options.gradlog_every or 0,
            "histograms": options.gradlog_histogram_every or 0,
            "tensors": options.gradlog_tensor_every,
            "states": (options.gradlog_state_every or 0) if options.log_hidden_states else 0,
        }
        self._postponed_to, self._postponed = 0, Due()

    def due(self, step: int) -> Due:
        options = self._options
        if not options.gradlog_start <= step <= (options.gradlog_stop or step):
            return Due()
        fires = [
            length > 0 and (step % length == 0 or step == self.first_step)
            for length in self._lengths.values()
        ]
        if step == self._postponed_to:
            fires = [now or earlier for now, earlier in zip(fires, self._postponed, strict=True)]
        return Due(*fires)

    def postpone(self, step: int) -> None:
        """The next step takes the sample of this one, which a loss scaler skips."""
        self._postponed_to, self._postponed = step + 1, self.due(step)

    def count(self, interval: Interval, last_step: int) -> int:
        """How often an interval fires in this launch, if that ends at `last_step`."""
        length = self._lengths[interval]
        first = max(self.first_step, self._options.gradlog_start)
        last = min(last_step, self._options.gradlog_stop or last_step)
        if length == 0 or last < first:
            return 0
        multiples = last // length - (first - 1) // length
        if first == self.first_step and first % length != 0:
            return multiples + 1
        return multiples
