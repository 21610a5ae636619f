"""Finds the lines of some scored corpora that are shown to be bad, and says why.

A high loss alone is no evidence, since a correct line with a rare word has one too, and that is
the line that a model most needs. So each reason needs a sign that no correct line has.

The scores are kept in a temporary database on disk, so memory does not grow with the corpus.
"""

import math
import sqlite3
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from .examples import Pair
from .scoring import Score

# For a normal distribution, the two quartiles are this many standard deviations apart.
_QUARTILES_APART = 1.349
# Differences under these are no sign of anything, even where most lines agree more closely still.
_SMALLEST_SPREADS = {"loss": 0.05, "ratio": 0.02}
_RARE, _COMMON = 0.05, 0.2  # Shares of a corpus's lines.
_STRONG_GAIN = 1  # With a smaller median gain, the model is too weak to be a witness.
# The surest reason comes first. `loss` and `ratio` are in standard deviations from the median.
# A rare word raises a line's loss, but its source still helps with the other words. A wrong pair's
# gain is small beside the usual gain, or beside the loss that is left to explain.
_REASON = """CASE
    WHEN defect IS NOT NULL THEN defect
    WHEN is_copy AND :copies_are_rare AND tokens > 3 THEN 'the target is a copy of the source'
    WHEN is_foreign(corpus, 0, src_script) AND is_foreign(corpus, 1, tgt_script)
        THEN 'the sides are swapped'
    WHEN is_foreign(corpus, 1, tgt_script) THEN 'the target is in the wrong script'
    WHEN is_foreign(corpus, 0, src_script) THEN 'the source is in the wrong script'
    WHEN ABS(ratio) > 5 AND ABS(log_ratio - :usual_ratio) > 0.9 AND difference > 3
        OR ABS(ratio) > 8 AND loss > 4 AND :is_strong
        THEN CASE WHEN ratio < 0 THEN 'the target is too short' ELSE 'the target is too long' END
    WHEN loss > 4 AND gain < MAX(:usual_gain, raw_loss - :usual_loss) / 2 AND :is_strong
        THEN 'the source does not explain the target'
    END"""


class DroppedLine(NamedTuple):
    """A line, from 1, and what is wrong with it."""

    line: int
    reason: str


class LineEvidence:
    """Call `add` for each line, then `choose` once, and then `dropped` for each corpus."""

    def __init__(self) -> None:
        self.lines = self.bad_lines = 0
        self.is_model_strong = True
        self._database = sqlite3.connect("")  # With no name, it is a file that deletes itself.
        self._database.execute(
            "CREATE TABLE scores (corpus, line, defect, tokens, loss, raw_loss, gain, ratio, "
            "log_ratio, difference, is_copy, src_script, tgt_script, reason)"
        )
        self._database.create_function("is_foreign", 3, self._is_foreign)
        self._corpora: dict[str, int] = {}
        self._scripts: dict[tuple[int, int], Counter[str]] = defaultdict(Counter)

    def add(self, score: Score, pair: Pair) -> None:
        """SQLite stores a NaN as NULL, which then counts for nothing."""
        self.lines += 1
        corpus = self._corpora.setdefault(score.corpus, len(self._corpora))
        defect, ratio, difference = None, None, None
        if score.tokens is None:
            defect = "the pair is empty or overlong"
        elif not math.isfinite(score.loss):
            defect = "the loss is not finite"
        elif pair.target is not None:
            ratio = math.log(score.tokens / (score.source_tokens + 1))  # Both with an end token.
            difference = abs(score.tokens - score.source_tokens - 1)
        scripts = [script_of(text or "") for text in (pair.source, pair.target)]
        for side, script in enumerate(scripts):
            self._scripts[corpus, side][script] += 1
        is_copy = pair.target is not None and pair.source.split() == pair.target.split()
        row = (
            corpus,
            score.line,
            defect,
            score.tokens,
            score.loss,
            score.loss,
            score.source_gain,
            ratio,
            ratio,
            difference,
            is_copy,
            *scripts,
            None,
        )
        self._database.execute(f"INSERT INTO scores VALUES ({', '.join('?' for _ in row)})", row)

    def choose(self, most: int) -> None:
        """If more lines than that are bad, those with the highest loss go."""
        run = self._database.execute
        run("CREATE INDEX by_corpus ON scores (corpus)")
        # Each language pair has lengths of its own. But a whole corpus may be bad, so the losses
        # and the gains are compared across the corpora.
        usual_gain = self._quartiles("gain", "1")[1]
        self.is_model_strong = usual_gain > _STRONG_GAIN
        of_all = {"usual_gain": usual_gain, "usual_loss": self._standardize("loss", "1")}
        for corpus in self._corpora.values():
            rows = f"corpus = {corpus}"
            (copies,) = run(f"SELECT AVG(is_copy) FROM scores WHERE {rows}").fetchone()
            usual = of_all | {"usual_ratio": self._standardize("ratio", rows)}
            known = {"copies_are_rare": copies < _RARE, "is_strong": self.is_model_strong}
            run(f"UPDATE scores SET reason = {_REASON} WHERE {rows}", usual | known)
        (self.bad_lines,) = run("SELECT COUNT(reason) FROM scores").fetchone()
        run(
            """CREATE TABLE dropped AS SELECT corpus, line, reason FROM scores
            WHERE reason IS NOT NULL ORDER BY defect IS NULL, loss DESC, corpus, line LIMIT ?""",
            (most,),
        )

    def dropped(self, corpus: str) -> Iterator[DroppedLine]:
        """In the order of the file."""
        query = "SELECT line, reason FROM dropped WHERE corpus = ? ORDER BY line"
        return map(DroppedLine._make, self._database.execute(query, (self._corpora.get(corpus),)))

    def close(self) -> None:
        self._database.close()

    def _is_foreign(self, corpus: int, side: int, script: str) -> bool:
        """A script that is merely rare may be right. One that belongs to the other side is not."""
        own, other = self._scripts[corpus, side], self._scripts[corpus, 1 - side]
        return (
            bool(script)
            and own[script] < _RARE * own.total()
            and other[script] > _COMMON * other.total()
        )

    def _quartiles(self, column: str, condition: str) -> list[float]:
        run, rows = self._database.execute, f"scores WHERE {column} IS NOT NULL AND {condition}"
        (count,) = run(f"SELECT COUNT(*) FROM {rows}").fetchone()
        in_order = f"SELECT {column} FROM {rows} ORDER BY {column} LIMIT 1 OFFSET ?"
        return [run(in_order, (count * n // 4,)).fetchone()[0] if count else 0 for n in (1, 2, 3)]

    def _standardize(self, column: str, condition: str) -> float:
        """By the quartiles, which the bad lines themselves hardly move. Returns the median."""
        low, median, high = self._quartiles(column, condition)
        spread = max((high - low) / _QUARTILES_APART, _SMALLEST_SPREADS[column])
        update = f"UPDATE scores SET {column} = ({column} - ?) / ? WHERE {condition}"
        self._database.execute(update, (median, spread))
        return median


def script_of(text: str) -> str:
    """That of most of its letters, such as "LATIN". Empty if it has none."""
    scripts = Counter(map(_script_of_letter, filter(str.isalpha, text[:200])))
    return scripts.most_common(1)[0][0] if scripts else ""


@cache
def _script_of_letter(letter: str) -> str:
    script = unicodedata.name(letter, "").partition(" ")[0]
    return "CJK" if script in ("HIRAGANA", "KATAKANA") else script  # Japanese mixes the three.
