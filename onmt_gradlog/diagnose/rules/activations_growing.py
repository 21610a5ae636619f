"""The rule `activations_growing`."""

import math
from collections import deque
from collections.abc import Iterator

from ...datatypes.measurements import ACTIVATION, STATE
from ...datatypes.rows import Finding
from ..facts import StepFacts
from ..rule import Rule, RunContext
from ..streaks import Streaks


class ActivationsGrowing(Rule):
    """Fires when a layer's output has grown many times over, and is still growing.

    The layers of a healthy Transformer grow too, over a long run. So this also needs a loss that
    is still poor and hardly falls, or a growth beyond all reason.
    """

    name = "activations_growing"
    title = "A layer's output keeps growing"
    explains = ("attention_collapse", "dead_units", "vanishing", "not_learning", "source_ignored")

    GROWTH = 20
    SMALLEST_RMS = 20  # A bounded output, such as an LSTM's, never gets here.
    HUGE_RMS = 1e4
    STALLED_GAIN = 0.03
    PATIENCE = 3

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._streaks = Streaks(self.PATIENCE)
        self._first: dict[str, float] = {}
        self._recent: deque[dict[str, float]] = deque(maxlen=2 * self.PATIENCE)

    def after_step(self, facts: StepFacts) -> Iterator[Finding]:
        states = facts.values(STATE, "rms", "state") or {}
        sizes = {name: rms for name, rms in states.items() if name.endswith(".h")}
        sizes |= facts.values(ACTIVATION, "rms", "layer") or {}
        if not sizes or self.run.first_finding(self.name):
            return
        self._first = {name: rms for name, rms in sizes.items() if rms} | self._first
        self._recent.append(sizes)
        if names := self._streaks.update(filter(self._is_growing, sizes)):
            name = max(names, key=lambda name: sizes[name] / self._first[name])
            yield self.finding(
                facts.row.step,
                name,
                f"The learning rate is too high: the output of {name} keeps growing, and the model "
                "learns badly.",
                f"The rms of {name} has grown from {self._first[name]:.3g} to {sizes[name]:.3g}, "
                f"and is still growing. The rate is now {facts.row.learning_rate:.3g}: "
                f"{self.advice.smaller_steps()}.",
            )

    def _is_growing(self, name: str) -> bool:
        rms, progress = self._recent[-1][name], self.run.progress
        if rms < max(self.SMALLEST_RMS, self.GROWTH * self._first.get(name, math.inf)):
            return False
        if rms <= self._recent[0].get(name, math.inf):
            return False
        is_stalled = progress.is_poor and progress.late_gain() < self.STALLED_GAIN
        return is_stalled or rms > self.HUGE_RMS
