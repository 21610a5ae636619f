"""The rule `overfitting`."""

import math
from collections.abc import Iterator

from ...datatypes.rows import Finding
from ..facts import Validation
from ..rule import Rule


class Overfitting(Rule):
    """Fires when validation keeps getting worse while the training loss stays low."""

    name = "overfitting"
    title = "The model is overfitting"

    VALIDATIONS = 3  # This many in a row are clearly worse than the best.
    WORSE_BY = 0.1

    def on_event(self, step: int, event: object) -> Iterator[Finding]:
        if not isinstance(event, Validation) or self.run.first_finding(self.name):
            return
        for trend in self.run.validations.trends():
            latest, best = trend.later[-self.VALIDATIONS :], trend.best
            losses = [trend.loss_since_best(checkup) for checkup in latest]
            if len(latest) < self.VALIDATIONS or min(losses) < self.WORSE_BY:
                continue
            now = latest[-1]
            # A validation before the first step has no training loss.
            reference = best if math.isfinite(best.training_loss) else trend.later[0]
            if losses[-1] >= losses[0] and now.training_loss < reference.training_loss:
                dropout = self.advice.change("raise", "dropout")
                yield self.finding(
                    step,
                    trend.metric,
                    f"The model is overfitting: validation was best at step {best.step:,}, and has "
                    "got worse since.",
                    f"Validation {trend.metric} was best at step {best.step:,} ({best.value:.4g}), "
                    f"and is now {now.value:.4g}. Meanwhile the training loss fell from "
                    f"{reference.training_loss:.3g} to {now.training_loss:.3g}. Use the checkpoint "
                    f"nearest to that step. To do better, add data, {dropout}, or use a smaller "
                    "model.",
                )
                return
