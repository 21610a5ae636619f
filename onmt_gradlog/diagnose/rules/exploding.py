"""The rule `exploding`."""

import math
from collections.abc import Iterator

from ...datatypes.rows import Finding, StepRow
from ...util.messages import as_sentence
from ..facts import StepFacts
from ..rule import EFFECTS_OF_LARGE_STEPS, Rule, RunContext


class Exploding(Rule):
    """Fires when the very first gradient is huge, which only the starting weights can cause."""

    name = "exploding"
    title = "The first gradient exploded"
    explains = (*EFFECTS_OF_LARGE_STEPS, "diverging", "update_too_large")

    LARGEST_RMS = 1000

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._steps_seen = 0

    def remember(self, row: StepRow) -> None:
        self._steps_seen += 1

    def after_step(self, facts: StepFacts) -> Iterator[Finding]:
        if self._steps_seen == 1 and has_exploded(facts, self.run):
            yield self.finding(
                facts.row.step,
                "model",
                "The starting weights are too large, so the very first gradient exploded.",
                f"The very first gradient has a norm of {facts.row.grad_norm:.3g}, so the starting "
                f"weights amplify it beyond use. {as_sentence(self.advice.smaller_weights())}",
            )


def has_exploded(facts: StepFacts, run: RunContext) -> bool:
    values = sum(map(run.size_of, facts.gradient_norms))
    return facts.row.grad_norm > Exploding.LARGEST_RMS * math.sqrt(values)
