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
        self._moved: dict[int, Due] = {}  # For the steps that take the samples of others.

    def due(self, step: int) -> Due:
        options = self._options
        if not options.gradlog_start <= step <= (options.gradlog_stop or step):
            return Due()
        if step in self._moved:
            return self._moved[step]
        return Due(
            *(
                length > 0 and (step % length == 0 or step == self.first_step)
                for length in self._lengths.values()
            )
        )

    def postpone(self, step: int) -> None:
        """The next step takes the sample of this one, which a loss scaler skips."""
        self._moved = {step + 1: self._due_in(range(step, step + 2))}

    def renumber(self, expected: int, actual: int) -> None:
        """A trainer may skip numbers, as Lightning does for the steps of its other optimizers.

        The hooks for the expected step are in place already, so the samples of the numbers
        that were passed over go to the step after it.
        """
        owed = self._due_in(range(expected + 1, actual + 2))
        self._moved = {actual: self.due(expected), actual + 1: owed}

    def _due_in(self, steps: range) -> Due:
        return Due(*map(any, zip(*map(self.due, steps), strict=True)))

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
