"""The rule `eval_mode`."""

from collections.abc import Iterator

from ...datatypes.rows import Finding
from ...util.messages import listed
from ..facts import InEvalMode, StepFacts
from ..rule import Rule, RunContext
from ..streaks import Streak


class EvalMode(Rule):
    """Fires when a module with dropout was training, and now takes steps in eval mode."""

    name = "eval_mode"
    title = "The model trains in eval mode"
    explains = ("overfitting",)

    PATIENCE = 3

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._stays_in_eval_mode = Streak(self.PATIENCE)

    def after_step(self, facts: StepFacts) -> Iterator[Finding]:
        found = facts.get(InEvalMode)
        if self._stays_in_eval_mode.update(found is not None) and found:
            since = facts.row.step - self.PATIENCE + 1
            yield self.finding(
                facts.row.step,
                found.modules[0],
                f"Since step {since:,} the model trains in eval mode, so its dropout is off.",
                f"Since step {since:,} these modules have been in eval mode, so their dropout does "
                f"nothing: {listed(found.modules)}. Call model.train() after each validation.",
            )
