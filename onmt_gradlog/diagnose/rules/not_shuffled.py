"""The rule `not_shuffled`."""

import random
from collections.abc import Iterator

from ...datatypes.findings import Finding
from ..facts import Facts
from ..rule import AFTER_LARGE_STEPS, Rule, Trouble
from ..setup_facts import SIDES, CorpusSample, CorpusSamples, distance, token_shares


class NotShuffled(Rule):
    """A long stretch of a corpus has other tokens than the whole, and the trainer's bucket is too
    small to mix them."""

    name = "not_shuffled"
    title = "The data is not shuffled"
    needs = (CorpusSamples,)
    leads_to = (Trouble.OVERFITTING, *AFTER_LARGE_STEPS)
    is_from_start = True
    repeats = "by name"

    MOST_STRETCHES, FEWEST_LINES = 8, 100
    # The distance between two mixes of tokens, beyond that of a shuffled stretch.
    UNLIKE = 0.3

    def judge(self, facts: Facts) -> Iterator[Finding]:
        corpora = facts[CorpusSamples].training
        readers = max(1, self.advice.number("world_size")) * max(
            1, self.advice.number("num_workers")
        )
        bucket = self.advice.number("bucket_size") * readers / (sum(c.weight for c in corpora) or 1)
        for corpus in corpora:
            count = min(self.MOST_STRETCHES, len(corpus.kept) // self.FEWEST_LINES)
            count = min(count, int(corpus.lines / max(1, bucket * corpus.weight)))
            if count > 1:
                yield from self._of_corpus(corpus, count)

    def _of_corpus(self, corpus: CorpusSample, count: int) -> Iterator[Finding]:
        size = len(corpus.kept) // count
        stretches = [corpus.kept[start * size : (start + 1) * size] for start in range(count)]
        shuffled = random.Random(0).sample(corpus.kept, size)
        for side, word in SIDES.items():
            whole, by_chance, *mixes = (
                token_shares([getattr(pair, side) for pair in pairs])
                for pairs in (corpus.kept, shuffled, *stretches)
            )
            distances = [distance(mix, whole) - distance(by_chance, whole) for mix in mixes]
            if max(distances) > self.UNLIKE:
                worst = stretches[distances.index(max(distances))]
                yield self.finding(
                    0,
                    corpus.name,
                    f"{corpus} is not shuffled.",
                    f"In lines {worst[0].line:,} to {worst[-1].line:,} of {corpus}, "
                    f"{max(distances):.0%} of the {word} tokens differ from the mix of the whole. "
                    f"That is measured on {corpus.method}. The trainer shuffles only within "
                    f"bucket_size: {self.advice.value('bucket_size')} lines, so the model forgets "
                    "one part while it learns another.",
                    "shuffle both files in the same order",
                    distance=max(distances),
                )
                return
