"""The rule `norm_overflow`."""

from collections.abc import Iterator

from ...datatypes.rows import Finding
from ..facts import StepFacts
from ..rule import Rule


class NormOverflow(Rule):
    """Fires when finite gradients have an infinite fp32 norm, so that clipping zeroes them."""

    name = "norm_overflow"
    title = "The gradient norm overflowed"

    def after_step(self, facts: StepFacts) -> Iterator[Finding]:
        if facts.row.clip_factor == 0:
            yield self.finding(
                facts.row.step,
                "model",
                "The gradient is so large that clipping turns it into zero.",
                f"The gradients are finite, but their norm of {facts.row.grad_norm:.3g} overflows "
                "when clipping squares it, so they were multiplied by 0 and nothing was learnt. "
                f"Put a clip_norm edit first, or {self.advice.smaller_weights()}.",
            )
