"""What `score` prints at its end. Its memory does not grow with the corpus."""

import heapq
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..analysis.examples import Pair
from ..analysis.scoring import Score
from ..util.messages import printable, shortened

TOP = 10


class TopLines:
    """The lines with the highest values so far. NaN is highest, and ties go to the earlier."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, float, str, Pair]] = []
        self._seen = 0

    def offer(self, value: float, corpus: str, pair: Pair) -> None:
        self._seen += 1
        keep = heapq.heappush if len(self._heap) < TOP else heapq.heappushpop
        keep(
            self._heap, (math.inf if math.isnan(value) else value, -self._seen, value, corpus, pair)
        )

    def rows(self, number_format: str) -> list[str]:
        return [
            f"{value:{number_format}}  {corpus}, line {pair.line}: "
            + " => ".join(shortened(side.strip(), 100) for side in pair[1:] if side)
            for _, _, value, corpus, pair in sorted(self._heap, reverse=True)
        ]


@dataclass
class Digest:
    """What is printed at the end, in a memory of its own size."""

    with_influence: bool
    worst: TopLines = field(default_factory=TopLines)
    influential: TopLines = field(default_factory=TopLines)
    losses: Counter[str] = field(default_factory=Counter)
    tokens: Counter[str] = field(default_factory=Counter)
    lines: Counter[str] = field(default_factory=Counter)
    unscored: int = 0

    def add(self, score: Score, pair: Pair) -> None:
        if score.tokens is None:
            self.unscored += 1
            return
        self.lines[score.corpus] += 1
        self.tokens[score.corpus] += score.tokens
        self.losses[score.corpus] += score.loss * score.tokens  # type: ignore[assignment]
        self.worst.offer(score.loss, score.corpus, pair)
        if score.influence > 0:
            self.influential.offer(score.influence, score.corpus, pair)

    def text(self, noise: Mapping[str, object]) -> str:
        worst = self.worst.rows("8.3f")
        lines = [f"The {len(worst)} worst lines, by loss per token:", *worst]
        lines += ["", "Loss per token, by corpus:"]
        lines += [
            f"{self.losses[name] / self.tokens[name]:8.3f}  {name} ({count:,} lines)"
            for name, count in self.lines.items()
        ]
        if self.unscored:
            lines.append(f"{self.unscored:,} empty or overlong pairs have a row with no values.")
        if self.with_influence:
            lines += ["", "The lines that push hardest toward the explained output, by influence:"]
            lines += self.influential.rows("8.3g") or ["None has a positive influence."]
        if noise:
            lines += [
                "",
                f"Noise scale: {noise['noise_scale']:,.1f} sentences. Up to about that size, a "
                "larger batch needs proportionally fewer steps; beyond it, little is gained. "
                "It is inf where these lines are too few to tell their mean gradient from 0.",
            ]
        if isinstance(cosines := noise.get("corpus_cosines"), dict) and cosines:
            lines += [
                "",
                "Cosines between the corpora's summed gradients. Near 1, two corpora teach the "
                "same; near 0 they are unrelated; under 0, learning one undoes the other.",
                *(f"{cosine:8.3f}  {a} and {b}" for (a, b), cosine in cosines.items()),
            ]
        return printable("\n".join(lines))
