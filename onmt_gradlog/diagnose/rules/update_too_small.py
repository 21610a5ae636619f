"""The rule `update_too_small`."""

from collections.abc import Iterator

from ...datatypes.measurements import UPDATE
from ...datatypes.rows import Finding
from ..facts import StepFacts
from ..rule import Rule, RunContext
from ..streaks import Streak


class UpdateTooSmall(Rule):
    """Fires when the whole model's update is too small for fp32 to hold."""

    name = "update_too_small"
    title = "The updates are too small to matter"

    SMALLEST_RATIO = 1e-8  # The level that Amazon SageMaker Debugger uses.
    PATIENCE = 3

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._is_too_small = Streak(self.PATIENCE)

    def after_step(self, facts: StepFacts) -> Iterator[Finding]:
        ratio = (facts.values(UPDATE, "ratio", "group") or {}).get("model")
        if ratio is not None and self._is_too_small.update(ratio < self.SMALLEST_RATIO):
            yield self.finding(
                facts.row.step,
                "model",
                "The updates are too small to change the weights.",
                f"In {self.PATIENCE} samples in a row the update was under {self.SMALLEST_RATIO:g} "
                f"of the weights (now {ratio:.2g}), where fp32 rounds most of it away. "
                f"{self.advice.change('Raise', self.run.terms.learning_rate)}, and check its decay "
                f"and {self.run.terms.clipping}.",
            )
