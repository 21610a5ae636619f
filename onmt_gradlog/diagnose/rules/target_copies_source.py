"""The rule `target_copies_source`."""

from collections import Counter
from collections.abc import Iterator

from ...datatypes.rows import Finding
from ..facts import StepFacts, TokenReport
from ..rule import Rule, RunContext


class TargetCopiesSource(Rule):
    """Fires when nearly every target of a corpus is the same as its source."""

    name = "target_copies_source"
    title = "The targets are copies of the sources"
    explains = ("unknown_tokens", "attention_collapse", "overfitting", "diverging", "misaligned")

    SHARE = 0.9
    # Batches are sorted by length, and the shortest lines, such as names, are often the same.
    STEPS, LINES = 3, 12

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._steps: Counter[str | None] = Counter()
        self._lines: Counter[str | None] = Counter()
        self._copies: Counter[str | None] = Counter()

    def after_step(self, facts: StepFacts) -> Iterator[Finding]:
        report = facts.get(TokenReport)
        for counts in report.corpora if report else ():
            corpus = counts.corpus
            self._steps[corpus] += 1
            self._lines[corpus] += counts.lines
            self._copies[corpus] += counts.copies
            lines, copies = self._lines[corpus], self._copies[corpus]
            has_enough = self._steps[corpus] >= self.STEPS and lines >= self.LINES
            if has_enough and copies >= self.SHARE * lines:
                named = self.run.names.corpus(corpus)
                yield self.finding(
                    facts.row.step,
                    corpus or "data",
                    f"The targets of {named} are copies of its sources.",
                    f"In {copies:,} of {lines:,} lines of {named}, the target is the same as the "
                    "source, so the model learns to copy and not to translate. Check that path_tgt "
                    "names the file of translations.",
                )
