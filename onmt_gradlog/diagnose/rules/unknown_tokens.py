"""The rule `unknown_tokens`."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from ...datatypes.rows import Finding
from ...util.messages import shortened
from ..facts import StepFacts, TokenCounts, TokenReport, UnknownWords
from ..rule import Rule, RunContext

_SIDES = {"src": "source", "tgt": "target"}
_PIECE_MARKS = ("▁", "@@", "￭", "Ġ", "##")


class UnknownTokens(Rule):
    """Fires when a large share of one side's tokens, in one corpus, are not in the vocabulary."""

    name = "unknown_tokens"
    title = "The vocabulary does not fit the text"
    explains = (
        *("source_ignored", "misaligned", "not_learning", "overfitting"),
        *("attention_collapse", "vanishing", "bad_lines"),
    )

    SHARE = 0.2  # A vocabulary of whole words leaves out a few percent.
    # The share is judged over at least this many tokens and lines. A larger excess needs fewer.
    TOKENS, LINES = 2000, 100
    OBVIOUS_SHARE, OBVIOUS_TOKENS = 0.4, 50

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._tokens: Counter[tuple[str | None, str]] = Counter()
        self._unknown: Counter[tuple[str | None, str]] = Counter()
        self._lines: Counter[str | None] = Counter()

    def after_step(self, facts: StepFacts) -> Iterator[Finding]:
        report = facts.get(TokenReport)
        for counts in report.corpora if report else ():
            self._lines[counts.corpus] += counts.lines
            for side in counts.tokens:
                self._tokens[counts.corpus, side] += counts.tokens[side]
                self._unknown[counts.corpus, side] += counts.unknown[side]
                if counts.unknown[side] and self._is_too_many(counts.corpus, side):
                    yield from self._finding(facts.row.step, counts, side)

    def _is_too_many(self, corpus: str | None, side: str) -> bool:
        tokens, unknown = self._tokens[corpus, side], self._unknown[corpus, side]
        if self._lines[corpus] < 10:
            return False
        if tokens >= self.OBVIOUS_TOKENS and unknown > self.OBVIOUS_SHARE * tokens:
            return True
        has_enough = tokens >= self.TOKENS and self._lines[corpus] >= self.LINES
        return has_enough and unknown > self.SHARE * tokens

    def _finding(self, step: int, counts: TokenCounts, side: str) -> Iterator[Finding]:
        if any((f.rule, f.name) == (self.name, side) for f in self.run.findings):
            return
        tokens = self._tokens[counts.corpus, side]
        share, words = self._unknown[counts.corpus, side] / tokens, counts.look_up(side)
        corpus, examples = self.run.names.corpus(counts.corpus), ""
        if words.examples:
            examples = f" For example: {' '.join(shortened(w, 30) for w in words.examples[:8])}"
        yield self.finding(
            step,
            side,
            f"The vocabulary does not fit the text: {share:.0%} of the {_SIDES[side]} tokens of "
            f"{corpus} are <unk>.",
            f"{share:.0%} of {tokens:,} {_SIDES[side]} tokens of {corpus} are not in the "
            f"vocabulary, so the model sees them as <unk>.{examples}",
            self._likely_cause(side, words),
        )

    def _likely_cause(self, side: str, words: UnknownWords) -> str:
        vocabulary, limit = f"{side}_vocab", f"{side}_vocab_size"
        has_numbers = _share(words.text, str.isdigit) > 0.9
        if has_numbers and _share(words.vocabulary, str.isdigit) < 0.5:
            return (
                "The file holds numbers, such as SentencePiece ids, but the vocabulary holds text. "
                "Encode the corpus into pieces and not into ids, or build the vocabulary from it."
            )
        pieces_in_text = _share(words.text, _is_piece)
        pieces_in_vocabulary = _share(words.vocabulary, _is_piece)
        if words.text and pieces_in_text == 0 and pieces_in_vocabulary > 0.1:
            return (
                "The vocabulary holds subword pieces, but the text is not split into pieces. Add "
                "the transform that made them, such as sentencepiece or bpe, to this corpus."
            )
        if pieces_in_text > 0.1 and pieces_in_vocabulary == 0:
            return (
                "The text is split into subword pieces, but the vocabulary holds whole words. "
                "Build it again, with the same transforms."
            )
        if len(words.vocabulary) >= (self.advice.number(limit) or math.inf):
            return (
                f"The vocabulary is cut at {limit}. {self.advice.change('Raise', limit)}, or split "
                "the text into subwords."
            )
        file = self.advice.value(vocabulary)
        return (
            f"The vocabulary{f' ({vocabulary}: {file})' if file else ''} was probably built from "
            "other data, or from too few lines. Build it again from this corpus, with -n_sample -1."
        )


def _is_piece(token: str) -> bool:
    return token.startswith(_PIECE_MARKS) or token.endswith(_PIECE_MARKS)


def _share(tokens: Sequence[str], test: Callable[[str], bool]) -> float:
    return sum(map(test, tokens)) / len(tokens) if tokens else 0.0
