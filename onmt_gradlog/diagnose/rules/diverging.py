"""The rule `diverging`."""

import math
from collections import deque
from collections.abc import Iterator
from statistics import median

from ...datatypes.rows import Finding, StepRow
from ..evidence import WRECKED_LOSS
from ..facts import StepFacts, Validation
from ..rule import EFFECTS_OF_LARGE_STEPS, Rule, RunContext
from ..streaks import Streak
from ..validations import Checkup


class Diverging(Rule):
    """Fires when a run loses much of what it had learnt.

    Either the training loss has climbed to twice its best, and back toward where it began. Or two
    validations in a row are far worse than the best, while the training loss has risen too.
    """

    name = "diverging"
    title = "The model is getting worse"
    explains = EFFECTS_OF_LARGE_STEPS

    WINDOW = 10  # The level of the loss is its median over this many steps.
    FACTOR = 2
    PATIENCE = 50
    VALIDATIONS, WORSE_BY = 2, 0.25
    TRAINING_RISE = 1.05
    BATCH_SPREAD = 3  # A hard batch has up to this many times the loss of an easy one.

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._losses: deque[float] = deque(maxlen=self.WINDOW)
        self._start = self._level = self._rate = math.nan
        self._best = Checkup(0, math.inf, math.inf, math.nan)
        self._stays_high = Streak(self.PATIENCE)

    def remember(self, row: StepRow) -> None:
        if not math.isfinite(row.loss):
            return
        self._losses.append(row.loss)
        self._level, self._rate = median(self._losses), row.learning_rate
        if math.isnan(self._start) and len(self._losses) == self.WINDOW:
            # A fine-tune's first batch may be an easy one. But a run that blows up in its first
            # steps did not start that high.
            self._start = min(max(self._losses), self.BATCH_SPREAD * self._losses[0])
        if len(self._losses) == self.WINDOW and self._level < self._best.value:
            self._best = Checkup(row.step, self._level, self._level, row.learning_rate)

    def after_step(self, facts: StepFacts) -> Iterator[Finding]:
        # A converged loss may double by chance, but it stays far under that of the first steps.
        # And a healthy run may have a bad stretch, from which it comes back.
        best = self._best
        has_doubled = 0 < self.FACTOR * best.value < self._level
        has_climbed = has_doubled and not self.run.lines.is_slight_rise(self._level - best.value)
        lasts = self._stays_high.update(has_climbed and self._level > self._start / 2)
        if lasts or (has_climbed and self._level > self._start):
            evidence = (
                f"The loss has climbed to {self._level:.3g} from its best of {best.value:.3g} at "
                f"step {best.step:,} (medians of {self.WINDOW} steps)."
            )
            yield self._finding(facts.row.step, best, evidence)

    def on_event(self, step: int, event: object) -> Iterator[Finding]:
        if not isinstance(event, Validation):
            return
        for trend in self.run.validations.trends():
            latest, best = trend.later[-self.VALIDATIONS :], trend.best
            is_far_worse = all(trend.loss_since_best(one) > self.WORSE_BY for one in latest)
            if len(latest) < self.VALIDATIONS or not is_far_worse:
                continue
            if all(one.training_loss > self.TRAINING_RISE * best.training_loss for one in latest):
                evidence = (
                    f"Validation {trend.metric} has gone from its best of {best.value:.3g} at step "
                    f"{best.step:,} to {latest[-1].value:.3g}, and the training loss from "
                    f"{best.training_loss:.3g} to {latest[-1].training_loss:.3g}."
                )
                yield self._finding(step, best, evidence)

    def _finding(self, step: int, best: Checkup, evidence: str) -> Finding:
        smaller_steps, rate = self.advice.smaller_steps(), best.learning_rate
        summary = f"The model has got worse since step {best.step:,}"
        cure = f"The learning rate is now {self._rate:.3g}. Resume from before that step, and "
        earlier = self.run.first_finding("update_too_large", "exploding")
        if earlier and earlier.step <= best.step:
            cure = (
                f"But the weights were already ruined at step {earlier.step:,} ({earlier.rule}). "
                "Start again from before that step, and "
            )
        elif self.run.first_finding("misaligned"):
            cure = (
                "Pairs that are out of step can cause this, so mend those first. If the model "
                "still gets worse, "
            )
        elif self._rate > 1.2 * rate:
            summary = (
                f"The learning rate rose too high: the model has got worse since step "
                f"{best.step:,}, when the rate was {rate:.3g}"
            )
            cure = (
                f"The learning rate was {rate:.3g} at that step, and is now {self._rate:.3g}. Keep "
                f"it under {rate:.3g}: resume from that step or an earlier one, and "
            )
        else:
            summary += f", so the learning rate of {rate:.3g} may be too high"
        return self.finding(step, "loss", f"{summary}.", f"{evidence} {cure}{smaller_steps}.")

    def on_checkpoint(self, facts: StepFacts) -> Iterator[Finding]:
        if facts.row.loss > WRECKED_LOSS:
            yield self.finding(
                facts.row.step,
                "loss",
                "This checkpoint predicts far worse than a blind guess.",
                f"The loss is {facts.row.loss:.3g} per token, far worse than a blind guess. Go "
                f"back to an earlier checkpoint, and {self.advice.smaller_steps()}.",
            )
