"""The rule `dead_units`."""

from collections.abc import Iterator

from ...datatypes.rows import Finding
from ..facts import DeadUnits, StepFacts
from ..rule import Rule, RunContext
from ..streaks import Streaks


class DeadLayer(Rule):
    """Fires when most units of a feed-forward layer output zero for every token."""

    name = "dead_units"
    title = "Most units of a layer are dead"
    explains = ("vanishing", "no_gradient", "not_learning")

    SHARE = 0.8  # Healthy Transformers are sparse, and may leave half of a layer unused.
    FEWEST_TOKENS = 30
    PATIENCE = 3

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._streaks = Streaks(self.PATIENCE)
        self._first_shares: dict[str, float] = {}

    def after_step(self, facts: StepFacts) -> Iterator[Finding]:
        found = facts.get(DeadUnits)
        if found is None or self.run.first_finding(self.name):
            return
        shares = {
            name: share
            for name, (share, tokens) in found.layers.items()
            if tokens >= self.FEWEST_TOKENS
        }
        self._first_shares = shares | self._first_shares
        dead = [name for name in shares if shares[name] > self.SHARE and self.run.progress.is_poor]
        certain = [name for name in dead if shares[name] == 1]  # This needs no second sample.
        if names := self._streaks.update(dead) or certain:
            name = max(names, key=lambda name: shares[name])
            first = self._first_shares[name]
            if first > self.SHARE:
                cause = "they were dead from the start"
                cure = "Look at how its weights and biases are initialised."
            else:
                cause = "the learning rate is probably too high"
                cure = f"Large updates do this: {self.advice.smaller_steps()}."
            yield self.finding(
                facts.row.step,
                name,
                f"Most units of {name} always output zero, and {cause}.",
                f"{shares[name]:.0%} of the units of {name} output zero for every token, and so "
                f"get no gradient. At the first sample it was {first:.0%}. {cure}",
            )
