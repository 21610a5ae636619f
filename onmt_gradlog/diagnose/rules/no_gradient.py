"""The rule `no_gradient`."""

from collections.abc import Iterator

from ...datatypes.rows import Finding
from ...util.globs import matches
from ...util.messages import listed
from ..facts import EndOfRun, StepFacts
from ..rule import Rule, RunContext


class NoGradient(Rule):
    """Fires when a trainable parameter gets no gradient, or only zeros, in the first steps."""

    name = "no_gradient"
    title = "Some parameters get no gradient"
    explains = ("source_ignored", "not_learning", "vanishing")

    STEPS = 10
    # For a run that ends sooner. Weights that start at zero, as in LoRA, silence a first step.
    FEWEST_STEPS = 3

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._silent = list(run.trained)
        self._steps_seen = self._last_step = 0

    def after_step(self, facts: StepFacts) -> Iterator[Finding]:
        if self._steps_seen == self.STEPS:
            return
        self._steps_seen, self._last_step = self._steps_seen + 1, facts.row.step
        self._silent = [name for name in self._silent if not facts.gradient_norms.get(name)]
        if self._steps_seen == self.STEPS:
            yield from self._findings()

    def on_event(self, step: int, event: object) -> Iterator[Finding]:
        if isinstance(event, EndOfRun) and self.FEWEST_STEPS <= self._steps_seen < self.STEPS:
            yield from self._findings()

    def _findings(self) -> Iterator[Finding]:
        idle = [name for name in self._silent if matches(name, self.run.never_used)]
        if unused := [name for name in self._silent if name not in idle]:
            yield self._finding(
                unused,
                "The loss does not use them: look for an unused layer or a detach(), or freeze "
                "them.",
            )
        if idle:
            yield self._finding(
                idle,
                f"{self.run.trainer.framework} itself builds that layer for these options and "
                "never uses it, so the cause is not in your data or your code.",
            )

    def _finding(self, names: list[str], reason: str) -> Finding:
        return self.finding(
            self._last_step,
            names[0],
            f"No gradient reaches {listed(names, 1)}, so that part of the model does not learn.",
            f"In {self._steps_seen} steps no gradient has reached {listed(names)}, though "
            f"trainable. {reason}",
        )
