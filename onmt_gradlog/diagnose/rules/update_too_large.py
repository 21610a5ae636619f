"""The rule `update_too_large`."""

from collections.abc import Iterator

from ...datatypes.measurements import UPDATE
from ...datatypes.rows import Finding
from ...util.messages import as_sentence
from ..facts import StepFacts
from ..rule import EFFECTS_OF_LARGE_STEPS, Rule, RunContext
from ..streaks import Streak


class UpdateTooLarge(Rule):
    """Fires when one update of a matrix is many times the size of its weights.

    Biases do not count, since they may rightly start at zero.
    """

    name = "update_too_large"
    title = "One update erased the weights"
    explains = (*EFFECTS_OF_LARGE_STEPS, "diverging", "bad_lines")

    LARGEST_RATIO = 10  # The level that Amazon SageMaker Debugger uses.

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._is_too_large = Streak()

    def after_step(self, facts: StepFacts) -> Iterator[Finding]:
        ratios = facts.values(UPDATE, "ratio", "parameter") or {}
        too_large = [
            name
            for name, ratio in ratios.items()
            if ratio > self.LARGEST_RATIO and self.run.is_matrix(name)
        ]
        if self._is_too_large.update(bool(too_large)):
            name, step = max(too_large, key=lambda name: ratios[name]), facts.row.step
            yield self.finding(
                step,
                name,
                f"The learning rate is far too high: the update of step {step:,} erased the "
                f"weights.",
                f"One update of {name} was {ratios[name]:.3g} times the size of its weights, which "
                f"erases what they held. {as_sentence(self.advice.smaller_steps())}",
            )
