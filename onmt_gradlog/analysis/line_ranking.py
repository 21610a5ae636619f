"""Chooses the worst lines of some scored corpora, and says what is wrong with each.

Three signs count: a high loss, a low source gain, and lengths that disagree. Each is measured in
standard deviations from the median line, and their sum ranks the lines. A good model makes the
first two decide. With a weak one, the lengths still find half of the misaligned pairs.

The scores are kept in a temporary database on disk, so memory does not grow with the corpus.
"""

import math
import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

from .scoring import Score

_REASONS = ("high loss", "low source gain", "lengths disagree")
# For a normal distribution, the two quartiles are this many standard deviations apart.
_QUARTILES_APART = 1.349
# Differences under these are no sign of anything, even where most lines agree more closely still.
# The ratio of the lengths is a logarithm, so 0.2 is about a fifth.
_SMALLEST_SPREADS = {"loss": 0.05, "gain": 0.05, "ratio": 0.2}


class DroppedLine(NamedTuple):
    """A line, from 1, and why it is among the worst."""

    line: int
    reason: str


class LineRanking:
    """Call `add` for each line, then `choose` once, and then `dropped` for each corpus."""

    def __init__(self) -> None:
        self.lines = 0
        self._database = sqlite3.connect("")  # With no name, it is a file that deletes itself.
        self._database.execute("CREATE TABLE scores (corpus, line, defect, loss, gain, ratio)")
        self._corpora: dict[str, int] = {}

    def add(self, score: Score) -> None:
        """SQLite stores a NaN as NULL, which then counts for nothing."""
        self.lines += 1
        corpus = self._corpora.setdefault(score.corpus, len(self._corpora))
        defect, ratio = None, None
        if score.tokens is None:
            defect = "empty or overlong"
        elif not math.isfinite(score.loss):
            defect = "loss is not finite"
        else:
            ratio = math.log(score.tokens / (score.source_tokens + 1))  # Both with an end token.
        row = (corpus, score.line, defect, score.loss, score.source_gain, ratio)
        self._database.execute("INSERT INTO scores VALUES (?, ?, ?, ?, ?, ?)", row)

    def choose(self, count: int) -> None:
        """Lines that could not be scored go first. Of equal lines, the earlier one goes."""
        run = self._database.execute
        # Each language pair has a ratio of its own. But a whole corpus may be bad, so the losses
        # and the gains are compared across the corpora.
        run("CREATE INDEX by_corpus ON scores (corpus)")
        for corpus in self._corpora.values():
            self._standardize("ratio", f"corpus = {corpus}")
        self._standardize("loss")
        self._standardize("gain")
        run(
            """CREATE TABLE dropped AS
            SELECT corpus, line, defect, IFNULL(loss, 0) AS high_loss,
                -IFNULL(gain, 0) AS low_gain, ABS(IFNULL(ratio, 0)) AS odd_lengths
            FROM scores
            ORDER BY defect IS NULL, high_loss + low_gain + odd_lengths DESC, corpus, line
            LIMIT ?""",
            (count,),
        )

    def dropped(self, corpus: str) -> Iterator[DroppedLine]:
        """In the order of the file."""
        query = "SELECT * FROM dropped WHERE corpus = ? ORDER BY line"
        for _, line, defect, *signs in self._database.execute(query, (self._corpora.get(corpus),)):
            yield DroppedLine(line, defect or _REASONS[signs.index(max(signs))])

    def close(self) -> None:
        self._database.close()

    def _standardize(self, column: str, condition: str = "1") -> None:
        """By the median and the quartiles, which the bad lines themselves hardly move."""
        run, rows = self._database.execute, f"scores WHERE {column} IS NOT NULL AND {condition}"
        (count,) = run(f"SELECT COUNT(*) FROM {rows}").fetchone()
        if not count:
            return
        in_order = f"SELECT {column} FROM {rows} ORDER BY {column} LIMIT 1 OFFSET ?"
        low, median, high = (run(in_order, (count * n // 4,)).fetchone()[0] for n in (1, 2, 3))
        spread = max((high - low) / _QUARTILES_APART, _SMALLEST_SPREADS[column])
        run(f"UPDATE scores SET {column} = ({column} - ?) / ? WHERE {condition}", (median, spread))
