"""The rule `stale_gradients`."""

from collections.abc import Iterator

from ...datatypes.rows import Finding
from ..facts import StepFacts, UnclearedGradient
from ..rule import EFFECTS_OF_LARGE_STEPS, Rule, RunContext
from ..streaks import Streak


class StaleGradients(Rule):
    """Fires when, step after step, a backward pass adds to the gradients of the step before."""

    name = "stale_gradients"
    title = "The gradients are never cleared"
    explains = (*EFFECTS_OF_LARGE_STEPS, "diverging", "update_too_large", "overfitting")

    PATIENCE = 3

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._is_stale = Streak(self.PATIENCE)

    def after_step(self, facts: StepFacts) -> Iterator[Finding]:
        found = facts.get(UnclearedGradient)
        if self._is_stale.update(found is not None) and found:
            yield self.finding(
                facts.row.step,
                found.parameter,
                "The gradients are not cleared between steps, so each update repeats the old ones.",
                f"In {self.PATIENCE} steps in a row, {found.parameter} still held the last step's "
                "gradient when the backward pass began. Call optimizer.zero_grad() after each "
                "step.",
            )
