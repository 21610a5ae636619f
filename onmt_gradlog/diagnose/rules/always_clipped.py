"""The rule `always_clipped`."""

from collections import deque
from collections.abc import Iterator
from statistics import median

from ...datatypes.rows import Finding, StepRow
from ..facts import StepFacts
from ..rule import Rule, RunContext
from ..streaks import Streak
from .exploding import has_exploded


class AlwaysClipped(Rule):
    """Fires when clipping shrinks every step to a small part of its size."""

    name = "always_clipped"
    title = "Every step is clipped hard"
    explains = ("update_too_small",)

    WINDOW = 50
    HARD_FACTOR = 0.05
    EXPLODED_FACTOR = 1e-4  # No one sets the limit this far under an ordinary gradient.

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._factors: deque[float] = deque(maxlen=self.WINDOW)
        self._is_hard = Streak()

    def remember(self, row: StepRow) -> None:
        self._factors.append(row.clip_factor)

    def after_step(self, facts: StepFacts) -> Iterator[Finding]:
        if len(self._factors) < self.WINDOW or max(self._factors) >= 1:
            return
        factor, option = median(self._factors), self.run.terms.clipping
        if not self._is_hard.update(factor < self.HARD_FACTOR):
            return
        if factor < self.EXPLODED_FACTOR or has_exploded(facts, self.run):
            cure = "Clipping only hides that the gradient has exploded: "
            cure += self.advice.smaller_weights()
        else:
            cure = f"{self.advice.change('Raise', option)} and {self.advice.lower_rate()}"
            if self.advice.value("normalization") == "sents":
                cure += ", or use normalization: tokens"
        yield self.finding(
            facts.row.step,
            "model",
            f"The gradient is far larger than {option}, so clipping shrinks every step.",
            f"Each of the last {self.WINDOW} steps was clipped, by a median factor of "
            f"{factor:.2g}, so {option} and not the gradient sets the step size. {cure}.",
        )
