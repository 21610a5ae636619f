"""The rule `order_ignored`."""

from collections.abc import Iterator

from ...datatypes.rows import Finding
from ..facts import OnSourceOrder, StepFacts
from ..rule import Rule


class OrderIgnored(Rule):
    """Fires when swapping two source tokens changes no prediction of a Transformer."""

    name = "order_ignored"
    title = "The model cannot see the order of the source"
    explains = ("overfitting", "not_learning")

    LARGEST_RATIO = 2e-4  # Rounding gives about 1e-5, and positions 0.1 or more.

    def after_step(self, facts: StepFacts) -> Iterator[Finding]:
        found = facts.get(OnSourceOrder)
        if found is None or found.ratio > self.LARGEST_RATIO:
            return
        if found.has_positions or self._has_relative_positions():
            return
        if self.advice.has("position_encoding_type") and not self._position_type():
            key, cure = "position_encoding_type", "Set position_encoding_type, which is now null."
        elif self.advice.has("position_encoding"):
            key = "position_encoding"
            cure = f"Set position_encoding: true (now {self.advice.setting(key)})."
        else:
            key, cure = "a position encoding", "Add a position encoding to the word vectors."
        yield self.finding(
            facts.row.step,
            "encoder",
            f"The model cannot see the order of the source tokens, because {key} is missing.",
            "When two source tokens swap places, no prediction changes, so the encoder reads each "
            f"sentence as a bag of words. {cure}",
        )

    def _position_type(self) -> str:
        value = self.advice.value("position_encoding_type")
        return value if isinstance(value, str) else ""

    def _has_relative_positions(self) -> bool:
        """They act through the attention weights, which start out nearly equal."""
        is_relative = self._position_type() in ("Relative", "Rotary", "Alibi")
        return is_relative or bool(self.advice.value("max_relative_positions"))
