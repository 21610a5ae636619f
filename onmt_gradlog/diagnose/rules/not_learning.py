"""The rule `not_learning`."""

import math
from collections.abc import Iterator

from ...datatypes.measurements import UPDATE
from ...datatypes.rows import Finding, StepRow
from ..facts import StepFacts, UpdateMargin
from ..rule import Rule, RunContext


class NotLearning(Rule):
    """Fires when the loss is no better than a guess by token frequency, or the updates have died.

    Every model starts out like that. So at growing intervals the rule asks for an experiment: how
    much larger could the update be? A very large answer convicts the rate at once, and any other
    stall must last for long.
    """

    name = "not_learning"
    title = "The model is not learning"
    explains = ("update_too_small", "vanishing", "source_ignored", "always_clipped", "spike")

    FIRST_CHECK = 100  # Each later check comes after half as many steps again.
    NO_BETTER = 0.98  # The model's loss over that of the guess.
    STALLED_GAIN = 0.01
    LOW_RATE_MARGIN = 1024  # Healthy runs have 1 to 64.
    FAR_WORSE, STEPS_IF_FAR_WORSE = 1.15, 200
    STEPS_WITHOUT_CAUSE = 1000  # A healthy RNN may stay level for some hundred steps.
    # Without the experiment, a level loss and an update under this share of the weights count.
    SMALLEST_RATIO = 2e-6
    # Many schedules end near 0. A rate has died if it is under this part of its peak for a tenth
    # of the run, and for this many steps.
    DEAD_RATE, DEAD_STEPS = 1e-5, 20

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._next_check = self.FIRST_CHECK
        self._steps = self._steps_at_dead_rate = 0
        self._peak_rate = 0.0
        self._is_warming_up = self._awaits_experiment = False
        self._ratio = math.nan  # Of the latest sampled update to the weights.

    def remember(self, row: StepRow) -> None:
        self._steps += 1
        self._is_warming_up = row.learning_rate > self._peak_rate
        self._peak_rate = max(self._peak_rate, row.learning_rate)
        is_dead = row.learning_rate < self.DEAD_RATE * self._peak_rate
        self._steps_at_dead_rate = self._steps_at_dead_rate + 1 if is_dead else 0

    def after_step(self, facts: StepFacts) -> Iterator[Finding]:
        # SGD's update shrinks with a clipped gradient. Then the rate is not the cause.
        is_clipped = self.run.first_finding("always_clipped") and self._is_plain_sgd()
        if is_clipped or self.run.first_finding(self.name):
            return
        row, progress = facts.row, self.run.progress
        if self._steps_at_dead_rate >= max(self.DEAD_STEPS, self._steps / 10):
            yield self._decayed(row)
        if ratios := facts.values(UPDATE, "ratio", "group"):
            self._ratio = ratios.get("model", math.nan)
        if margin := facts.get(UpdateMargin):
            self._awaits_experiment = False
            yield from self._judge(row, margin.factor)
        if progress.steps < self._next_check:
            return
        self._next_check += self._next_check // 2
        over_guess = progress.part(0.75, 1).over_guess
        if math.isnan(over_guess) or self._awaits_experiment:  # This trainer cannot run it.
            yield from self._judge_without_experiment(row)
        self._awaits_experiment = over_guess > self.NO_BETTER
        if self._awaits_experiment:
            self.run.requests.add(UpdateMargin)

    def _judge(self, row: StepRow, margin: float) -> Iterator[Finding]:
        progress = self.run.progress
        over_guess = progress.part(0.75, 1).over_guess
        state = (
            f"After {progress.steps:,} steps the loss is {over_guess:.2f} times that of a guess by "
            "token frequency alone."
        )
        is_stalled = progress.late_gain() < self.STALLED_GAIN
        if margin >= self.LOW_RATE_MARGIN * self._rise_to_come(row.step):
            yield self._too_low(
                row,
                f"{state} An update {margin:,.0f} times as large as this step's would still have "
                "lowered its batch's loss.",
            )
        elif not is_stalled or self._is_warming_up:
            return
        elif over_guess > self.FAR_WORSE and margin <= 4:
            if progress.steps >= self.STEPS_IF_FAR_WORSE:
                yield self.finding(
                    row.step,
                    "model",
                    f"The model is not learning, because the learning rate of "
                    f"{row.learning_rate:.3g} is too high.",
                    f"{state} It has stopped falling, and a larger update would only raise it. So "
                    f"the rate of {row.learning_rate:.3g} is too high: "
                    f"{self.advice.smaller_steps()}.",
                )
        elif progress.steps >= self.STEPS_WITHOUT_CAUSE:
            yield self.finding(
                row.step,
                "model",
                f"After {progress.steps:,} steps the model is no better than a blind guess.",
                f"{state} The rate is not far too low, since the update could be only about "
                f"{margin:g} times as large. Check that the inputs and the targets belong "
                f"together, and then {self.advice.lower_rate()}.",
            )

    def _judge_without_experiment(self, row: StepRow) -> Iterator[Finding]:
        progress = self.run.progress
        early, late = progress.part(0, 0.25).loss, progress.part(0.75, 1).loss
        is_level = abs(early - late) < 0.03 * abs(early)
        if is_level and self._ratio * self._rise_to_come(row.step) < self.SMALLEST_RATIO:
            yield self._too_low(
                row,
                f"In {progress.steps:,} steps the loss has only gone from {early:.4g} to "
                f"{late:.4g}. Each update is {self._ratio:.2g} of the weights, where about 0.001 "
                "is usual.",
            )

    def _is_plain_sgd(self) -> bool:
        return str(self.advice.value("optim") or self.advice.value("optimizer")).lower() == "sgd"

    def _rise_to_come(self, step: int) -> float:
        """How many times larger a warm-up will yet make the rate. Infinite if that is unknown."""
        if not self._is_warming_up:
            return 1
        return max(1, (self.advice.number(self.run.terms.warm_up) or math.inf) / step)

    def _too_low(self, row: StepRow, evidence: str) -> Finding:
        cure, rate = self.advice.higher_rate(), row.learning_rate
        return self.finding(
            row.step,
            "model",
            f"The model is not learning, because the learning rate of {rate:.3g} is too low.",
            f"{evidence} So the rate of {rate:.3g} is too low ({self.advice.rate_settings()}): "
            f"{cure}.",
        )

    def _decayed(self, row: StepRow) -> Finding:
        return self.finding(
            row.step,
            "model",
            f"The model has stopped learning, because the learning rate has decayed to "
            f"{row.learning_rate:.2g}.",
            f"The learning rate has decayed from {self._peak_rate:.3g} to {row.learning_rate:.2g}, "
            f"so the last {self._steps_at_dead_rate:,} steps have hardly changed the weights. Make "
            f"the schedule decay later or more slowly ({self.advice.rate_settings()}).",
        )
