"""Rules over what only sampled steps show: update ratios, gates and attention."""

from collections.abc import Iterator, Mapping, Sequence

from ..util.messages import listed
from ..records.rows import SATURATED_HIGH, SATURATED_LOW, Finding, Scalars, Sentence
from .streaks import Streaks

# The levels that Amazon SageMaker Debugger uses.
LARGEST_RATIO, SMALLEST_RATIO = 10, 1e-8
SATURATED_SHARE = 0.95
COLLAPSED_SHARE = 0.95
SHORTEST_SENTENCE = 4
PATIENCE = 3


class SampleRules:
    def __init__(self) -> None:
        self._too_large, self._too_small = Streaks(1), Streaks(PATIENCE)
        self._saturated, self._collapsed = Streaks(PATIENCE), Streaks(PATIENCE)

    def after_update(
        self, step: int, ratios: Mapping[str, float], whole_ratio: float
    ) -> Iterator[Finding]:
        """`ratios` covers matrices only: a bias may rightly start at zero."""
        largest = max(ratios, key=lambda name: ratios[name], default=None)
        if largest and self._too_large.update(["model"] * (ratios[largest] > LARGEST_RATIO)):
            yield Finding(
                "update_too_large",
                step,
                largest,
                f"One update of {largest} was {ratios[largest]:.3g} times the size of its weights, "
                "which erases what they held. Lower learning_rate or max_grad_norm.",
            )
        if self._too_small.update(["model"] * (whole_ratio < SMALLEST_RATIO)):
            yield Finding(
                "update_too_small",
                step,
                "model",
                f"In {PATIENCE} samples in a row the update was under {SMALLEST_RATIO:g} of the "
                f"weights (now {whole_ratio:.2g}), where fp32 rounds most of it away. Raise "
                "learning_rate, and check its decay and max_grad_norm.",
            )

    def after_states(
        self, step: int, scalars: Sequence[Scalars], sentences: Sequence[Sentence]
    ) -> Iterator[Finding]:
        shares = {
            name: stats["saturated_low"] + stats["saturated_high"]
            for _, name, stats in scalars
            if "saturated_low" in stats
        }
        if names := self._saturated.update(n for n in shares if shares[n] > SATURATED_SHARE):
            names.sort(key=lambda name: -shares[name])
            yield Finding(
                "saturated_gates",
                step,
                names[0],
                f"For {PATIENCE} samples nearly every value of {listed(names)} was under "
                f"{SATURATED_LOW} or over {SATURATED_HIGH} ({shares[names[0]]:.0%} of the first), "
                "where a gate passes little gradient. Lower param_init or learning_rate.",
            )
        yield from self._attention(step, sentences)

    def _attention(self, step: int, sentences: Sequence[Sentence]) -> Iterator[Finding]:
        peaks = []
        for sentence in sentences:
            attention = sentence.states.get("attention")
            if attention is not None and min(attention.shape) >= SHORTEST_SENTENCE:
                received = attention.numpy().mean(axis=0)
                peaks.append((float(received.max()), sentence.src[int(received.argmax())]))
        if peaks and self._collapsed.update(["attention"] * (min(peaks)[0] > COLLAPSED_SHARE)):
            yield Finding(
                "attention_collapse",
                step,
                "attention",
                f"For {PATIENCE} samples, all the target words of each sentence put at least "
                f"{min(peaks)[0]:.0%} of their attention on one source token (now "
                f"{listed(repr(token) for _, token in peaks)}), so attention aligns nothing. "
                "Lower learning_rate, add a warm-up, or try global_attention: mlp.",
            )
