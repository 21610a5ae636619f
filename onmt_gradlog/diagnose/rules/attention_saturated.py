"""The rule `attention_saturated`."""

from collections.abc import Iterator

from ...datatypes.measurements import ACTIVATION
from ...datatypes.rows import Finding
from ...util.messages import as_sentence
from ..facts import AttentionSpread, StepFacts
from ..rule import Rule, RunContext
from ..streaks import Streaks


class AttentionSaturated(Rule):
    """Fires when each head of a layer puts nearly all its weight on one key, by large logits.

    A model that has learnt its task may attend just as sharply. So this also needs a loss that is
    still poor, or logits at a level that is known to do harm.
    """

    name = "attention_saturated"
    title = "Attention has saturated"
    explains = (
        *("activations_growing", "attention_collapse", "dead_units", "vanishing"),
        *("source_ignored", "not_learning", "spike"),
    )

    LOWEST_ENTROPY = 0.15  # In nats.
    WIDEST_ENTROPY = 1.0  # Among fewer than about three keys, any attention is sharp.
    LARGE_LOGIT = 50
    HARMFUL_LOGIT = 1000  # Wortsman et al., 2023.
    PATIENCE = 3

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._streaks = Streaks(self.PATIENCE)
        self._first_logits: dict[str, float] = {}

    def after_step(self, facts: StepFacts) -> Iterator[Finding]:
        spread = facts.get(AttentionSpread)
        if spread is None or self.run.first_finding(self.name):
            return
        entropies = facts.values(ACTIVATION, "entropy", "layer") or {}
        logits = facts.values(ACTIVATION, "max_logit", "layer") or {}
        self._first_logits = logits | self._first_logits
        limit = self.LARGE_LOGIT if self.run.progress.is_poor else self.HARMFUL_LOGIT
        names = self._streaks.update(
            name
            for name, entropy in entropies.items()
            if entropy < self.LOWEST_ENTROPY and logits.get(name, 0) > limit
            if spread.widest_entropies[name] > self.WIDEST_ENTROPY
        )
        if not names:
            return
        name = min(names, key=lambda name: entropies[name])
        first = self._first_logits[name]
        if logits[name] > 3 * first:
            cause = "The learning rate is too high"
            cure = f"The rate is now {facts.row.learning_rate:.3g}: {self.advice.smaller_steps()}."
        elif self.run.progress.is_poor:
            cause = "The starting weights are too large"
            cure = as_sentence(self.advice.smaller_weights())
        else:  # A good model that was like this when we first saw it.
            return
        yield self.finding(
            facts.row.step,
            name,
            f"{cause}: the attention of {name} has saturated, and can hardly learn.",
            f"Each head of {name} puts nearly all its weight on one key. Its entropy is "
            f"{entropies[name]:.2g} of a possible {spread.widest_entropies[name]:.2g}. Its largest "
            f"logit is {logits[name]:,.0f}, and was {first:,.1f} at the first sample. {cure}",
        )
