"""Rules over what every step shows: its loss, its gradient norm and its clipping."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from statistics import median
from typing import NamedTuple

from ..datatypes.rows import Finding, StepRow
from .advice import Advice, sentence
from .evidence import Evidence
from .streaks import Streaks

WINDOW = 50
NORM_SPIKE = 25  # Healthy RNN runs reach 14, from sentence lengths and short-lived bursts.
LOSS_SPIKE = 3
HARD_CLIP = 0.05
DIVERGING_WINDOW = 10
DIVERGING_FACTOR = 2
EXPLODED_RMS = 1000


class Level:
    """The recent level of a series, and whether a value jumps far above it."""

    def __init__(self, factor: float, over_highest: float) -> None:
        self._factor, self._over_highest = factor, over_highest
        self._recent: deque[float] = deque(maxlen=WINDOW)
        self._level = self._highest_level = 0.0

    def jumped_from(self, value: float) -> float | None:
        recent, level = self._recent, self._level
        if not (level > 0 and math.isfinite(value)):
            return None
        # A few first steps say little about a level. And once a model has converged, a hard
        # batch is many times the usual one, yet no worse than the start of training.
        factor = self._factor * (1 if len(recent) >= 5 else 10)
        bounds = factor * level, 2 * max(recent), self._over_highest * self._highest_level
        return level if value > max(bounds) else None

    def add(self, value: float) -> None:
        if math.isfinite(value):
            self._recent.append(value)
            self._level = median(self._recent)
            self._highest_level = max(self._highest_level, self._level)


class Spike(NamedTuple):
    """The levels that the norm and the loss jumped from, if each did."""

    norm_level: float | None
    loss_level: float | None


class StepRules:
    def __init__(self, advice: Advice) -> None:
        self._advice = advice
        self._norm_level, self._loss_level = Level(NORM_SPIKE, 2), Level(LOSS_SPIKE, 1)
        self._quiet_until = 0
        self._factors: deque[float] = deque(maxlen=WINDOW)
        self._losses: deque[float] = deque(maxlen=DIVERGING_WINDOW)
        self._first_loss = math.nan
        self._best_loss, self._best_step = math.inf, 0
        self._clipped, self._overflowed, self._diverged = Streaks(1), Streaks(1), Streaks(1)
        self._high = Streaks(WINDOW)
        self._is_first_step = True

    def remember(self, row: StepRow) -> None:
        """Takes in a finite step that made an update, as a resume does with the recorded ones."""
        self._is_first_step = False
        self._norm_level.add(row.grad_norm)
        self._loss_level.add(row.loss)
        self._factors.append(row.clip_factor)
        if math.isfinite(row.loss):
            self._losses.append(row.loss)
            if math.isnan(self._first_loss):
                self._first_loss = row.loss
            if len(self._losses) == DIVERGING_WINDOW and median(self._losses) < self._best_loss:
                self._best_loss, self._best_step = median(self._losses), row.step

    def rest_after(self, spike_step: int) -> None:
        self._quiet_until = spike_step + WINDOW

    def spike(self, row: StepRow) -> Spike | None:
        found = Spike(
            self._norm_level.jumped_from(row.grad_norm), self._loss_level.jumped_from(row.loss)
        )
        return found if any(found) and row.step >= self._quiet_until else None

    def tell_spike(
        self, row: StepRow, spike: Spike, norms: Mapping[str, float], evidence: Evidence
    ) -> Finding:
        self.rest_after(row.step)
        name, facts = "loss", []
        if spike.norm_level:
            name = max(norms, key=lambda name: norms[name])
            facts.append(
                f"The gradient norm jumped to {row.grad_norm:.3g} from a recent median of "
                f"{spike.norm_level:.3g}; {name} has the largest part, {norms[name]:.3g}."
            )
        if spike.loss_level:
            facts.append(f"The loss jumped to {row.loss:.3g} from a recent {spike.loss_level:.3g}.")
        total = sum(suspect.share for suspect in evidence.suspects)
        caveats = list(evidence.caveats)
        if evidence.suspects and not evidence.failed and not abs(total - 1) < 0.02:
            caveats.append(
                f"The shares add up to {total:.0%}, so they are approximate: the dropout could "
                "not be replayed, or the loss has terms beyond its criterion."
            )
        lines = [" ".join(facts), *self._advice.after_spike(evidence), *caveats]
        lines += evidence.listing("The largest shares of this step's gradient:")
        return Finding("spike", row.step, name, "\n".join(lines), evidence.lines)

    def after_step(self, row: StepRow, values: int) -> Iterator[Finding]:
        """For a finite step that made an update, in a model with that many trained values."""
        exploded = row.grad_norm > EXPLODED_RMS * math.sqrt(values)
        if exploded and self._is_first_step:
            yield Finding(
                "exploding",
                row.step,
                "model",
                f"The very first gradient has a norm of {row.grad_norm:.3g}, so the starting "
                f"weights amplify it beyond use. {sentence(self._advice.smaller_weights())}",
            )
        self.remember(row)
        yield from self._clipping(row, exploded)
        yield from self._diverging(row)

    def _clipping(self, row: StepRow, exploded: bool) -> Iterator[Finding]:
        if self._overflowed.update(["model"] * (row.clip_factor == 0)):
            yield Finding(
                "norm_overflow",
                row.step,
                "model",
                f"The gradients are finite, but their norm of {row.grad_norm:.3g} overflows when "
                "clipping squares it, so they were multiplied by 0 and nothing was learnt. Put a "
                f"clip_norm edit first, or {self._advice.smaller_weights()}.",
            )
        factors = self._factors
        hard = len(factors) == WINDOW and max(factors) < 1 and median(factors) < HARD_CLIP
        if self._clipped.update(["model"] * hard):
            yield Finding(
                "always_clipped",
                row.step,
                "model",
                f"Each of the last {WINDOW} steps was clipped, by a median factor of "
                f"{median(factors):.2g}, so max_grad_norm and not the gradient sets the step "
                f"size. {self._advice.less_clipping(exploded or median(factors) < 1e-4)}",
            )

    def _diverging(self, row: StepRow) -> Iterator[Finding]:
        level = median(self._losses) if self._losses else math.nan
        # A converged loss may double by chance, but it stays far under that of the first step.
        # And a healthy run may have a bad stretch, from which it comes back.
        doubled = 0 < DIVERGING_FACTOR * self._best_loss < level
        lasts = self._high.update(["loss"] * (doubled and level > self._first_loss / 2))
        if self._diverged.update(lasts or ["loss"] * (doubled and level > self._first_loss)):
            yield Finding(
                "diverging",
                row.step,
                "loss",
                f"The loss has climbed to {level:.3g} from its best of {self._best_loss:.3g} at "
                f"step {self._best_step:,} (medians of {DIVERGING_WINDOW} steps), and the learning "
                f"rate is now {row.learning_rate:.3g}. Resume from before that step, and "
                f"{self._advice.smaller_steps()}.",
            )
