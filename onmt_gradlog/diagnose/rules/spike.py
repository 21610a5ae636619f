"""The rule `spike`."""

import math
from collections import deque
from collections.abc import Iterator
from statistics import median

from ...datatypes.rows import Finding, StepRow
from ..evidence import NAMED_LINES, Evidence
from ..facts import StepFacts
from ..rule import Rule, RunContext


class Level:
    """The recent level of a series, and whether a value jumps far above it."""

    def __init__(self, factor: float, over_highest: float) -> None:
        self._factor = factor
        self._over_highest = over_highest
        self._recent: deque[float] = deque(maxlen=Spike.WINDOW)
        self.median = 0.0
        self._highest_median = 0.0

    def is_jump(self, value: float) -> bool:
        if not (self.median > 0 and math.isfinite(value)):
            return False
        # The first few steps say little about a level.
        factor = self._factor if len(self._recent) >= 5 else 10 * self._factor
        if value <= max(factor * self.median, 2 * max(self._recent)):
            return False
        # Once a model has converged, a hard batch is many times the usual one. But it is no
        # worse than the start of training.
        return value > self._over_highest * self._highest_median

    def add(self, value: float) -> None:
        if math.isfinite(value):
            self._recent.append(value)
            self.median = median(self._recent)
            self._highest_median = max(self._highest_median, self.median)


class Spike(Rule):
    """Fires when one step's gradient norm or loss is far above those of the steps before it."""

    name = "spike"
    title = "The loss or the gradient jumped"
    repeats = True

    WINDOW = 50  # The steps that give the level. After a finding, the rule rests for as many.
    NORM_FACTOR = 25  # Healthy RNN runs reach 14, from sentence lengths and short-lived bursts.
    LOSS_FACTOR = 3

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._norms = Level(self.NORM_FACTOR, over_highest=2)
        self._losses = Level(self.LOSS_FACTOR, over_highest=1)
        # The step that jumped, and the levels that its norm and its loss jumped from, or 0.
        self._jump = (0, 0.0, 0.0)

    def remember(self, row: StepRow) -> None:
        self._norms.add(row.grad_norm)
        self._losses.add(row.loss)

    def wants_replay(self, row: StepRow) -> bool:
        norm_level = self._norms.median if self._norms.is_jump(row.grad_norm) else 0.0
        loss_level = self._losses.median if self._losses.is_jump(row.loss) else 0.0
        if not (norm_level or loss_level) or self._is_resting(row.step):
            return False
        self._jump = (row.step, norm_level, loss_level)
        return True

    def after_step(self, facts: StepFacts) -> Iterator[Finding]:
        row, (step, norm_level, loss_level) = facts.row, self._jump
        if step != row.step:
            return
        name, jumps = "loss", []
        if norm_level:
            name, largest = max(facts.gradient_norms.items(), key=lambda item: item[1])
            jumps.append(
                f"The gradient norm jumped to {row.grad_norm:.3g} from a recent median of "
                f"{norm_level:.3g}; {name} has the largest part, {largest:.3g}."
            )
        if loss_level:
            jumps.append(f"The loss jumped to {row.loss:.3g} from a recent {loss_level:.3g}.")
        evidence = facts.get(Evidence) or Evidence()
        cause, explanation = self._cause(evidence)
        yield self.finding(
            step,
            name,
            f"The {'loss' if loss_level else 'gradient norm'} jumped at step {step:,}{cause}.",
            " ".join(jumps),
            explanation,
            *evidence.caveats,
            *self.run.names.listing(
                "The largest shares of this step's gradient", evidence.suspects
            ),
            lines=evidence.suspects,
        )

    def _is_resting(self, step: int) -> bool:
        spikes = (finding.step for finding in self.run.findings if finding.rule == self.name)
        return step < max(spikes, default=-self.WINDOW) + self.WINDOW

    def _cause(self, evidence: Evidence) -> tuple[str, str]:
        """Returns the end of the summary, and the explanation with its advice."""
        noun, suspects = self.run.terms.row, evidence.suspects
        if len(suspects) < 3 or evidence.failed:
            return "", (
                f"There is no evidence of the cause: it can be a bad {noun} in this batch, or a "
                "step that was too large."
            )
        shares = [suspect.share for suspect in suspects]
        few = min(NAMED_LINES, max(1, len(shares) // 5))
        for count in range(1, few + 1):
            if (held := sum(shares[:count])) > 0.5 * sum(shares):
                verb = "holds" if count == 1 else "hold"
                return f", because of {self.run.names.in_a_sentence(suspects[0])}", (
                    f"{count} of {len(shares):,} {noun}s {verb} {held:.0%} of the gradient, which "
                    f"points to bad data: mend or remove such {noun}s."
                )
        return ", which points to a learning rate that is too high", (
            f"The gradient is spread over all {len(shares):,} {noun}s, which points to the "
            f"optimizer and not the data. If the loss stays up, {self.advice.smaller_steps()}."
        )
