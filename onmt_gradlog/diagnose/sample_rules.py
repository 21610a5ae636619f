"""Rules over what only sampled steps show: update ratios, gates and attention."""

from collections.abc import Iterable, Iterator, Mapping

from ..datatypes.measurements import Measurement
from ..datatypes.rows import Finding
from ..datatypes.states import ATTENTION, SATURATED_HIGH, SATURATED_LOW, Sentence
from ..util.messages import listed
from .advice import Advice, sentence
from .streaks import Streaks

# The levels that Amazon SageMaker Debugger uses.
LARGEST_RATIO, SMALLEST_RATIO = 10, 1e-8
SATURATED_SHARE = 0.95
COLLAPSED_SHARE = 0.95
SHORTEST_SENTENCE = 4
PATIENCE = 3

Peak = tuple[float, str]


class UpdateRules:
    def __init__(self, advice: Advice) -> None:
        self._advice = advice
        self._too_large, self._too_small = Streaks(1), Streaks(PATIENCE)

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
                f"which erases what they held. {sentence(self._advice.smaller_steps())}",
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


def attention_peaks(sentences: Iterable[Sentence]) -> Iterator[Peak]:
    """For each sentence, the source token that gets the most attention, and its share."""
    for one in sentences:
        attention = one.states.get(ATTENTION.name)
        if attention is not None and min(attention.shape) >= SHORTEST_SENTENCE:
            received = attention.numpy().mean(axis=0)
            yield float(received.max()), one.src[int(received.argmax())]


class StateRules:
    def __init__(self, advice: Advice, patience: int = PATIENCE) -> None:
        self._advice = advice
        self._saturated, self._collapsed = Streaks(patience), Streaks(patience)
        self._when = f"For {patience} samples" if patience > 1 else "In these sentences"

    def after_states(self, step: int, states: Measurement, peaks: list[Peak]) -> Iterator[Finding]:
        low, high = (states.values(f"saturated_{end}", "state") for end in ("low", "high"))
        shares = {name: low[name] + high[name] for name in low}
        if names := self._saturated.update(n for n in shares if shares[n] > SATURATED_SHARE):
            names.sort(key=lambda name: -shares[name])
            yield Finding(
                "saturated_gates",
                step,
                names[0],
                f"{self._when} nearly every value of {listed(names)} was under "
                f"{SATURATED_LOW} or over {SATURATED_HIGH} ({shares[names[0]]:.0%} of the first), "
                f"where a gate passes little gradient. {sentence(self._advice.smaller_weights())}",
            )
        collapsed = all(share > COLLAPSED_SHARE for share, _ in peaks)
        if peaks and self._collapsed.update([ATTENTION.name] * collapsed):
            yield Finding(
                "attention_collapse",
                step,
                ATTENTION.name,
                f"{self._when}, all the target words of each sentence put at least "
                f"{min(peaks)[0]:.0%} of their attention on one source token (now "
                f"{listed(repr(token) for _, token in peaks)}), so attention aligns nothing. "
                f"{sentence(self._advice.livelier_attention())}",
            )
