"""The rule `saturated_gates`."""

from collections.abc import Iterator

from ...datatypes.measurements import STATE
from ...datatypes.rows import Finding
from ...datatypes.states import SATURATED_HIGH, SATURATED_LOW
from ...util.messages import as_sentence, listed
from ..facts import StepFacts
from ..rule import Rule, RunContext
from ..streaks import Streaks


class SaturatedGates(Rule):
    """Fires when nearly every value of an RNN's gate is close to 0 or to 1."""

    name = "saturated_gates"
    title = "An RNN's gates are saturated"
    explains = (
        "vanishing",
        "attention_collapse",
        "not_learning",
        "source_ignored",
        "always_clipped",
    )

    SHARE = 0.95
    PATIENCE = 3

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._streaks = Streaks(self.PATIENCE)

    def after_step(self, facts: StepFacts) -> Iterator[Finding]:
        shares = self._saturated(facts)
        if shares is not None and (names := self._streaks.update(shares)):
            when = f"For {self.PATIENCE} samples"
            yield self._finding(facts, when, {name: shares[name] for name in names})

    def on_checkpoint(self, facts: StepFacts) -> Iterator[Finding]:
        if shares := self._saturated(facts):
            yield self._finding(facts, "In these sentences", shares)

    def _saturated(self, facts: StepFacts) -> dict[str, float] | None:
        """The saturated gates with their shares, or None at a step without states."""
        low = facts.values(STATE, "saturated_low", "state")
        high = facts.values(STATE, "saturated_high", "state")
        if low is None or high is None:
            return None
        shares = {name: low[name] + high[name] for name in low}
        return {name: share for name, share in shares.items() if share > self.SHARE}

    def _finding(self, facts: StepFacts, when: str, shares: dict[str, float]) -> Finding:
        names = sorted(shares, key=lambda name: -shares[name])
        return self.finding(
            facts.row.step,
            names[0],
            f"The gate {names[0]} is always fully open or shut, so it passes little gradient.",
            f"{when} nearly every value of {listed(names)} was under {SATURATED_LOW} or over "
            f"{SATURATED_HIGH} ({shares[names[0]]:.0%} of the first), where a gate passes little "
            f"gradient. {as_sentence(self.advice.smaller_weights())}",
        )
