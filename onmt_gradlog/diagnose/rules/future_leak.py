"""The rule `future_leak`."""

from collections.abc import Iterator

from ...datatypes.rows import Finding
from ..facts import OnLaterTargets, StepFacts
from ..rule import Rule


class FutureLeak(Rule):
    """Fires when the prediction at a target position depends on later target tokens."""

    name = "future_leak"
    title = "The decoder sees the words that it must predict"
    explains = ("source_ignored", "attention_saturated", "attention_collapse", "overfitting")

    SMALLEST_RATIO = 1e-6  # With a causal mask, the ratio is exactly 0.

    def after_step(self, facts: StepFacts) -> Iterator[Finding]:
        ratio = (facts.get(OnLaterTargets) or OnLaterTargets(0)).share
        if ratio > self.SMALLEST_RATIO:
            cure = self.advice.copy_attention_fault() or (
                "Give the decoder's self-attention a causal mask, and make no RNN or convolution "
                "over the target look ahead."
            )
            yield self.finding(
                facts.row.step,
                "model",
                "The model can see later target tokens, so it can read the answer that it should "
                "predict.",
                "The loss of the first half of each target depends on the tokens of the second "
                f"half: the gradient there is {ratio:.2g} times that of the first half, and should "
                f"be 0. So the training loss does not show how well the model generates. {cure}",
            )
