"""Scores whole corpora as a stream, in one process or split among ranks."""

from collections.abc import Iterator, Sequence

from tqdm import tqdm

from ..util.ranks import Ranks
from .examples import Pair, Tokenizer, windows
from .scoring import Score, Scorer

WINDOW = 1024  # Lines that are sorted by length together. Ranks take whole windows in turn.


def stream(
    scorer: Scorer, tokenizers: Sequence[Tokenizer], ranks: Ranks, show_progress: bool
) -> Iterator[tuple[Score, Pair]]:
    """Every line in file order, on every rank."""
    with ranks.failing_together():
        # This first reading finds bad bytes and unequal lengths before any work is done.
        total = sum(1 for tokenizer in tokenizers for _ in tokenizer.corpus.pairs())
    jobs = (
        (tokenizer, window)
        for tokenizer in tokenizers
        for window in windows(tokenizer.corpus.pairs(), WINDOW)
    )
    with tqdm(total=total, unit="line", desc="scoring", disable=not show_progress) as progress:
        for turn in windows(jobs, ranks.size):
            with ranks.failing_together():
                mine = scorer.scores(*turn[ranks.rank]) if ranks.rank < len(turn) else []
            for scores, (_, pairs) in zip(ranks.gather(mine), turn, strict=False):
                yield from zip(scores, pairs, strict=True)
                progress.update(len(pairs))
