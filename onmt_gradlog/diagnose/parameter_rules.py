"""Rules about single parameters: those that get no gradient, too little, or no optimizer."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from torch import Tensor

from ..capture.parameters import Parameters
from ..datatypes.rows import Finding
from ..util.globs import matches
from ..util.messages import listed
from .advice import Advice
from .streaks import Streaks

VANISHED_RMS = 1e-7  # The level that Amazon SageMaker Debugger uses for the mean magnitude.
VANISHED_SHARE = 1e-6
VANISHED_STEPS = 20
SILENT_STEPS = 10


def vanished(
    tensors: Mapping[str, Tensor], norms: Mapping[str, float], whole: float
) -> dict[str, float]:
    """The rms of each gradient that has all but vanished.

    Matrices only: some biases, such as that of attention keys, rightly get nothing. And relative
    too, since every gradient is small once a model has converged.
    """
    return {
        name: rms
        for name, norm in norms.items()
        if norm < VANISHED_SHARE * whole and tensors[name].dim() > 1
        if (rms := norm / math.sqrt(tensors[name].numel() or 1)) < VANISHED_RMS
    }


def vanishing(
    step: int, when: str, rms: Mapping[str, float], whole: float, advice: Advice
) -> Finding:
    names = sorted(rms, key=lambda name: rms[name])
    return Finding(
        "vanishing",
        step,
        names[0],
        f"{when} almost no gradient has reached {listed(names)}: the first has an rms of "
        f"{rms[names[0]]:.2g}, while the whole norm is {whole:.3g}. Look for saturated units, and "
        f"{advice.smaller_weights()}; or use fewer layers.",
    )


def hidden_layers(step: int, containers: Iterable[str]) -> Iterator[Finding]:
    for name in containers:
        yield Finding(
            "not_optimized",
            step,
            name,
            f"{name} is a plain Python container, so torch does not see the layers in it: "
            "they are neither trained nor saved. Use nn.ModuleList or nn.ModuleDict.",
        )


def unheld(parameters: Parameters) -> list[str]:
    held = parameters.optimized
    return [name for name, p in parameters.tensors.items() if p.requires_grad and name not in held]


def not_optimized(step: int, names: Sequence[str]) -> Iterator[Finding]:
    if names:
        yield Finding(
            "not_optimized",
            step,
            names[0],
            f"The optimizer does not hold {listed(names)}, though trainable. Build the "
            "optimizer after the whole model, or freeze them with requires_grad_(False).",
        )


class ParameterRules:
    def __init__(
        self, parameters: Parameters, advice: Advice, framework: str, never_used: Iterable[str]
    ) -> None:
        """`never_used` holds globs of the parameters that the framework builds and leaves idle."""
        self._parameters = parameters
        self._advice = advice
        self._framework = framework
        self._never_used = tuple(never_used)
        self._vanished = Streaks(VANISHED_STEPS)
        self._silent = [name for name, p in parameters.optimized.items() if p.requires_grad]
        self._steps_seen = 0
        self._last_step = 0

    def after_step(self, step: int, norms: Mapping[str, float], whole: float) -> Iterator[Finding]:
        """For a finite step that made an update; `norms` are those of `grad`."""
        rms = vanished(self._parameters.tensors, norms, whole)
        if names := self._vanished.update(name for name in rms if name not in self._silent):
            own = {name: rms[name] for name in names}
            yield vanishing(step, f"For {VANISHED_STEPS} steps", own, whole, self._advice)
        self._steps_seen += 1
        self._last_step = step
        self._silent = [name for name in self._silent if not norms.get(name)]
        if self._steps_seen == SILENT_STEPS:
            yield from self._no_gradient()

    def at_end(self) -> Iterator[Finding]:
        if 2 < self._steps_seen < SILENT_STEPS:  # Zero weights, as in LoRA, silence a first step.
            yield from self._no_gradient()

    def _no_gradient(self) -> Iterator[Finding]:
        expected = [name for name in self._silent if matches(name, self._never_used)]
        reasons = {
            "The loss does not use them: look for an unused layer or a detach(), or freeze them.": [
                name for name in self._silent if name not in expected
            ],
            f"{self._framework} itself builds that layer for these options and never uses it, so "
            "the cause is not in your data or your code.": expected,
        }
        for reason, names in reasons.items():
            if names:
                facts = f"In {self._steps_seen} steps no gradient has reached {listed(names)}"
                message = f"{facts}, though trainable. {reason}"
                yield Finding("no_gradient", self._last_step, names[0], message)
