"""The rule `vanishing`."""

import math
from collections.abc import Iterator

from ...datatypes.rows import Finding
from ...util.messages import listed
from ..facts import StepFacts
from ..rule import Rule, RunContext
from ..streaks import Streaks


class Vanishing(Rule):
    """Fires when almost no gradient reaches a weight matrix, step after step.

    Biases do not count: some, such as that of attention's keys, rightly get nothing.
    """

    name = "vanishing"
    title = "The gradient vanishes in some layers"

    SMALLEST_RMS = 1e-7  # The level that Amazon SageMaker Debugger uses for the mean magnitude.
    # Of the whole norm. Without this, every gradient of a converged model would count.
    SMALLEST_SHARE = 1e-6
    PATIENCE = 20

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._streaks = Streaks(self.PATIENCE)
        self._ever_reached: set[str] = set()  # The others are for `no_gradient`.

    def after_step(self, facts: StepFacts) -> Iterator[Finding]:
        rms = self._vanished(facts)
        names = self._streaks.update(name for name in rms if name in self._ever_reached)
        if len(self._ever_reached) < len(self.run.shapes):
            self._ever_reached.update(name for name, norm in facts.gradient_norms.items() if norm)
        if names:
            when = f"For {self.PATIENCE} steps"
            yield self._finding(facts, when, {name: rms[name] for name in names})

    def on_checkpoint(self, facts: StepFacts) -> Iterator[Finding]:
        if rms := self._vanished(facts):
            yield self._finding(facts, "From these sentences", rms)

    def _vanished(self, facts: StepFacts) -> dict[str, float]:
        """The rms of each gradient that has all but vanished."""
        found, limit = {}, self.SMALLEST_SHARE * facts.row.grad_norm
        for name, norm in facts.gradient_norms.items():
            if norm < limit and self.run.is_matrix(name):
                rms = norm / math.sqrt(self.run.size_of(name) or 1)
                if rms < self.SMALLEST_RMS:
                    found[name] = rms
        return found

    def _finding(self, facts: StepFacts, when: str, rms: dict[str, float]) -> Finding:
        names = sorted(rms, key=lambda name: rms[name])
        return self.finding(
            facts.row.step,
            names[0],
            f"Almost no gradient reaches {names[0]}, so it does not learn.",
            f"{when} almost no gradient has reached {listed(names)}: the first has an rms of "
            f"{rms[names[0]]:.2g}, while the whole norm is {facts.row.grad_norm:.3g}. Look for "
            f"saturated units, and {self.advice.smaller_weights()}; or use fewer layers.",
        )
