"""The rule `diverging`."""

import math
from collections import deque
from collections.abc import Iterator
from statistics import median

from ...datatypes.rows import Finding, StepRow
from ..evidence import WRECKED_LOSS
from ..facts import StepFacts
from ..rule import Rule, RunContext
from ..streaks import Streak


class Diverging(Rule):
    """Fires when the loss has climbed to twice its best, and back toward where it began."""

    name = "diverging"
    title = "The model is getting worse"

    WINDOW = 10  # The level of the loss is its median over this many steps.
    FACTOR = 2
    PATIENCE = 50

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._losses: deque[float] = deque(maxlen=self.WINDOW)
        self._first_loss = self._level = math.nan
        self._best_loss, self._best_step = math.inf, 0
        self._stays_high = Streak(self.PATIENCE)

    def remember(self, row: StepRow) -> None:
        if not math.isfinite(row.loss):
            return
        self._losses.append(row.loss)
        self._level = median(self._losses)
        if math.isnan(self._first_loss):
            self._first_loss = row.loss
        if len(self._losses) == self.WINDOW and self._level < self._best_loss:
            self._best_loss, self._best_step = self._level, row.step

    def after_step(self, facts: StepFacts) -> Iterator[Finding]:
        # A converged loss may double by chance, but it stays far under that of the first step.
        # And a healthy run may have a bad stretch, from which it comes back.
        has_doubled = 0 < self.FACTOR * self._best_loss < self._level
        lasts = self._stays_high.update(has_doubled and self._level > self._first_loss / 2)
        if lasts or (has_doubled and self._level > self._first_loss):
            yield self.finding(
                facts.row.step,
                "loss",
                f"The model has got worse since step {self._best_step:,}.",
                f"The loss has climbed to {self._level:.3g} from its best of {self._best_loss:.3g} "
                f"at step {self._best_step:,} (medians of {self.WINDOW} steps), and the learning "
                f"rate is now {facts.row.learning_rate:.3g}. Resume from before that step, and "
                f"{self.advice.smaller_steps()}.",
            )

    def on_checkpoint(self, facts: StepFacts) -> Iterator[Finding]:
        if facts.row.loss > WRECKED_LOSS:
            yield self.finding(
                facts.row.step,
                "loss",
                "This checkpoint predicts far worse than a blind guess.",
                f"The loss is {facts.row.loss:.3g} per token, far worse than a blind guess. Go "
                f"back to an earlier checkpoint, and {self.advice.smaller_steps()}.",
            )
