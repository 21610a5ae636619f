"""Rules over what every step shows: its loss, its gradient norms and its clipping."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from statistics import median

from ..capture.parameters import Parameters
from ..util.messages import listed
from ..records.rows import Finding, StepRow
from .streaks import Streaks

WINDOW = 50
NORM_SPIKE = 25  # Healthy RNN runs reach 14, from sentence lengths and short-lived bursts.
LOSS_SPIKE = 3
HARD_CLIP = 0.05
VANISHED_RMS = 1e-7  # The level that Amazon SageMaker Debugger uses for the mean magnitude.
VANISHED_SHARE = 1e-6
VANISHED_STEPS = 20
SILENT_STEPS = 10


class Level:
    """The recent level of a series, and whether a value jumps far above it."""

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._recent: deque[float] = deque(maxlen=WINDOW)
        self._highest_level = 0.0

    def jump_from(self, value: float) -> float | None:
        """Adds `value`. Returns the level that it jumped from, if it did."""
        if not math.isfinite(value):
            return None
        recent, jumped = self._recent, False
        level = median(recent) if recent else 0.0
        if level > 0:
            # A few first steps say little about a level. And once a model has converged, a
            # hard batch is many times the usual one, yet no worse than the start of training.
            factor = self._factor * (1 if len(recent) >= 5 else 10)
            self._highest_level = max(self._highest_level, level)
            jumped = value > max(factor * level, 2 * max(recent), 2 * self._highest_level)
        recent.append(value)
        return level if jumped else None


class GradientRules:
    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._norm_level, self._loss_level = Level(NORM_SPIKE), Level(LOSS_SPIKE)
        self._quiet_until = 0
        self._factors: deque[float] = deque(maxlen=WINDOW)
        self._clipped, self._overflowed = Streaks(1), Streaks(1)
        self._vanished = Streaks(VANISHED_STEPS)
        self._silent = [name for name, p in parameters.optimized().items() if p.requires_grad]
        self._steps_seen = 0
        self._last_step = 0

    def at_start(self, step: int) -> Iterator[Finding]:
        for name in self._parameters.hidden():
            yield Finding(
                "not_optimized",
                step,
                name,
                f"{name} is a plain Python container, so torch does not see the layers in it: "
                "they are neither trained nor saved. Use nn.ModuleList or nn.ModuleDict.",
            )
        held = self._parameters.optimized()
        missing = [
            n for n, p in self._parameters.tensors.items() if p.requires_grad and n not in held
        ]
        if missing:
            yield Finding(
                "not_optimized",
                step,
                missing[0],
                f"The optimizer does not hold {listed(missing)}, though trainable. Build the "
                "optimizer after the whole model, or freeze them with requires_grad_(False).",
            )

    def after_step(self, row: StepRow, norms: Mapping[str, float]) -> Iterator[Finding]:
        """For a finite step that made an update; `norms` are those of `grad`."""
        yield from self._spike(row, norms)
        yield from self._clipping(row)
        yield from self._vanishing(row, norms)
        self._steps_seen += 1
        self._last_step = row.step
        self._silent = [name for name in self._silent if not norms.get(name)]
        if self._steps_seen == SILENT_STEPS:
            yield from self._no_gradient()

    def at_end(self) -> Iterator[Finding]:
        if 2 < self._steps_seen < SILENT_STEPS:  # Zero weights, as in LoRA, silence a first step.
            yield from self._no_gradient()

    def _spike(self, row: StepRow, norms: Mapping[str, float]) -> Iterator[Finding]:
        norm_level = self._norm_level.jump_from(row.grad_norm)
        loss_level = self._loss_level.jump_from(row.loss)
        if row.step < self._quiet_until or not (norm_level or loss_level):
            return
        self._quiet_until = row.step + WINDOW
        name, evidence = "loss", ""
        if norm_level:
            name = max(norms, key=lambda name: norms[name])
            evidence = (
                f"The gradient norm jumped to {row.grad_norm:.3g} from a recent median of "
                f"{norm_level:.3g}; {name} has the largest part, {norms[name]:.3g}. "
            )
        if loss_level:
            evidence += f"The loss jumped to {row.loss:.3g} from a recent {loss_level:.3g}. "
        cure = "If the loss stays up, lower learning_rate or max_grad_norm, or add a warm-up."
        yield Finding("spike", row.step, name, evidence + cure)

    def _clipping(self, row: StepRow) -> Iterator[Finding]:
        if self._overflowed.update(["model"] * (row.clip_factor == 0)):
            yield Finding(
                "norm_overflow",
                row.step,
                "model",
                f"The gradients are finite, but their norm of {row.grad_norm:.3g} overflows when "
                "clipping squares it, so they were multiplied by 0 and nothing was learnt. Lower "
                "param_init or learning_rate, or put a clip_norm edit first.",
            )
        factors = self._factors
        factors.append(row.clip_factor)
        hard = len(factors) == WINDOW and max(factors) < 1 and median(factors) < HARD_CLIP
        if self._clipped.update(["model"] * hard):
            yield Finding(
                "always_clipped",
                row.step,
                "model",
                f"Each of the last {WINDOW} steps was clipped, by a median factor of "
                f"{median(factors):.2g}, so max_grad_norm and not the gradient sets the step "
                "size. Raise max_grad_norm and lower learning_rate, or use normalization: tokens.",
            )

    def _vanishing(self, row: StepRow, norms: Mapping[str, float]) -> Iterator[Finding]:
        tensors = self._parameters.tensors
        # Matrices only: some biases, such as that of attention keys, rightly get nothing. And
        # relative too, since every gradient is small once a model has converged.
        rms = {
            name: norm / math.sqrt(tensors[name].numel() or 1)
            for name, norm in norms.items()
            if norm < VANISHED_SHARE * row.grad_norm and tensors[name].dim() > 1
            if name not in self._silent
        }
        if names := self._vanished.update(n for n, value in rms.items() if value < VANISHED_RMS):
            names.sort(key=lambda name: rms[name])
            yield Finding(
                "vanishing",
                row.step,
                names[0],
                f"For {VANISHED_STEPS} steps almost no gradient has reached {listed(names)}: the "
                f"first has an rms of {rms[names[0]]:.2g}, while the whole norm is "
                f"{row.grad_norm:.3g}. Check param_init and saturated units, or use fewer layers.",
            )

    def _no_gradient(self) -> Iterator[Finding]:
        if self._silent:
            yield Finding(
                "no_gradient",
                self._last_step,
                self._silent[0],
                f"In {self._steps_seen} steps no gradient has reached {listed(self._silent)}, "
                "though trainable. The loss does not use them: look for an unused layer or a "
                "detach(), or freeze them.",
            )
