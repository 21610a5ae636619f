"""The rule `rows_mixed`."""

from collections.abc import Iterator

from ...datatypes.rows import Finding
from ..facts import OnOtherRows, StepFacts
from ..rule import Rule


class RowsMixed(Rule):
    """Fires when the loss of one row of a batch depends on the input of other rows."""

    name = "rows_mixed"
    title = "The rows of a batch leak into each other"
    explains = ("not_learning", "source_ignored", "overfitting", "future_leak", "order_ignored")

    SMALLEST_RATIO = 1e-4  # In a sound model, the ratio is exactly 0.

    def after_step(self, facts: StepFacts) -> Iterator[Finding]:
        ratio, noun = (facts.get(OnOtherRows) or OnOtherRows(0)).share, self.run.terms.row
        if ratio <= self.SMALLEST_RATIO:
            return
        cure = self.advice.copy_attention_fault() or (
            "Check batch_first in every RNN and attention layer, any view() that should be a "
            "transpose(), and the axis of every softmax and mean."
        )
        if self.advice.value("bridge") and not self.advice.copy_attention_fault():
            cure = f"Some releases of OpenNMT-py do this with {self.advice.setting('bridge')}."
        yield self.finding(
            facts.row.step,
            "model",
            f"The model mixes the rows of a batch, so one {noun}'s result depends on the others.",
            f"The loss of one {noun} depends on the other {noun}s of its batch: the gradient at "
            f"their inputs is {ratio:.2g} times that at its own, and should be 0. {cure}",
        )
