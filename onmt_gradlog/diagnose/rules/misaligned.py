"""The rule `misaligned`."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from ...datatypes.rows import Finding
from ...datatypes.states import Origin
from ..evidence import Suspect
from ..facts import ControlGains, SourceGains, StepFacts
from ..line_history import length_correlation
from ..out_of_step import FEWEST_LINES, RangeFinder, Tally
from ..rule import Rule, RunContext


class _Sample(NamedTuple):
    """One line's source gain, and the step at which it was measured."""

    step: int
    corpus: str | None
    line: int
    gain: float


class Misaligned(Rule):
    """Fires when the source does not help on one corpus or range of lines, but does on the rest.

    A model that has not learnt to use its source, or has lost that, looks the same on any lines.
    So only lines count that were checked after it had learnt, and it must still use its source on
    other lines when those have been seen. But a small model soon unlearns that on wrong pairs. So
    it is also proof if the lengths of the two sides agree outside the range, and not inside it.
    """

    name = "misaligned"
    title = "Sources and targets are out of step"
    explains = ("spike", "diverging", "overfitting", "source_ignored", "attention_collapse")

    KEPT_SAMPLES = 20_000
    # Long sentences have long translations. Lines whose lengths agree this well are true pairs,
    # on which the model may just be slower to learn.
    ALIGNED_LENGTHS, UNRELATED_LENGTHS = 0.5, 0.2
    # The gain of the suspect lines is at most this part of the others'.
    GAIN_SHARE = 0.3

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._samples: deque[_Sample] = deque(maxlen=self.KEPT_SAMPLES)
        self._has_learnt = False

    def after_step(self, facts: StepFacts) -> Iterator[Finding]:
        checked = facts.get(SourceGains) or facts.get(ControlGains)
        if checked is None:
            return
        step = facts.row.step
        self._samples += (
            _Sample(step, one.origin.corpus, one.origin.line or 0, one.gain)
            for one in checked.lines
        )
        corpora = list(dict.fromkeys(sample.corpus for sample in self._samples))
        self._has_learnt = self._has_learnt or self._drop_those_before_learning(corpora)
        for corpus in corpora if self._has_learnt else ():
            if not any((f.rule, f.name) == (self.name, corpus) for f in self.run.findings):
                yield from self._judge(step, corpus)

    def _drop_those_before_learning(self, corpora: Sequence[str | None]) -> bool:
        """Returns whether the latest checks show that the model uses its source."""
        for first in sorted({sample.step for sample in self._samples}, reverse=True)[:8]:
            latest = [sample for sample in self._samples if sample.step >= first]
            for corpus in corpora:
                if Tally.of(s.gain for s in latest if s.corpus == corpus).uses_source:
                    self._samples = deque(latest, maxlen=self.KEPT_SAMPLES)
                    return True
        return False

    def _judge(self, step: int, corpus: str | None) -> Iterator[Finding]:
        of_corpus = sorted((s for s in self._samples if s.corpus == corpus), key=lambda s: s.line)
        finder = RangeFinder()
        for sample in of_corpus:
            finder.add(sample.line, sample.gain)
        if not finder.ranges():
            return
        found = max(finder.ranges(), key=lambda candidate: candidate.tally.lines)
        # Lines outside the range are good only if they show it. A few may be lucky.
        before = Tally.of(s.gain for s in of_corpus if s.line < found.first)
        after = Tally.of(s.gain for s in of_corpus if s.line > found.last)
        first = found.first if before.uses_source else 0
        last = found.last if after.uses_source else math.inf
        suspects = [s for s in of_corpus if first <= s.line <= last]
        others = [s for s in self._samples if s.corpus != corpus or not first <= s.line <= last]
        inside, outside = self._length_correlations(corpus, first, last)
        if inside > self.ALIGNED_LENGTHS or not Tally.of(s.gain for s in suspects).ignores_source:
            return
        lengths_part = inside < self.UNRELATED_LENGTHS and outside > self.ALIGNED_LENGTHS
        if lengths_part or self._still_uses_source(suspects, others):
            yield self._finding(step, corpus, suspects, others, first, last)

    def _still_uses_source(self, suspects: Sequence[_Sample], others: Sequence[_Sample]) -> bool:
        since = median(sample.step for sample in suspects)
        meanwhile = [sample.gain for sample in others if sample.step >= since]
        if not Tally.of(meanwhile).uses_source:
            self.run.requests.add(ControlGains)
            return False
        return median(s.gain for s in suspects) < self.GAIN_SHARE * median(meanwhile)

    def _length_correlations(
        self, corpus: str | None, first: int, last: float
    ) -> tuple[float, float]:
        """Between sources and targets: in this range of a corpus, and in the rest of it."""
        table = self.run.lines.table(corpus)
        is_inside = (np.maximum(table["line"], 0) >= first) & (table["line"] <= last)
        inside, outside = (
            length_correlation({name: column[rows] for name, column in table.items()})
            for rows in (is_inside, ~is_inside)
        )
        return inside, outside

    def _finding(
        self,
        step: int,
        corpus: str | None,
        suspects: Sequence[_Sample],
        others: Sequence[_Sample],
        first: int,
        last: float,
    ) -> Finding:
        named = self.run.names.corpus(corpus)
        tallies = Tally.of(s.gain for s in suspects), Tally.of(s.gain for s in others)
        if first:
            first = self._sharpened(corpus, suspects, others)
            where = f"from about line {first:,}"
            if math.isfinite(last):
                where += f" to about line {last:,}"
            cure = f"Compare the two files around line {first:,}: one has probably lost a line."
        else:
            where = (
                f"up to about line {last:,}" if math.isfinite(last) else "on every line seen so far"
            )
            cure = "Check that both files hold the same sentences in the same order."
        return self.finding(
            step,
            corpus or "data",
            f"The sources and targets of {named} are out of step {where}.",
            f"The sources and targets of {named} are out of step {where}. With another line's "
            f"source, {tallies[0].share:.0%} of {tallies[0].lines:,} such lines got worse, which "
            f"is chance. Of {tallies[1].lines:,} other lines, {tallies[1].share:.0%} did. {cure} "
            "onmt-gradlog score -source_gain checks every line.",
            lines=[Suspect(Origin(corpus, first), "")] if first else [],
        )

    def _sharpened(
        self, corpus: str | None, suspects: Sequence[_Sample], others: Sequence[_Sample]
    ) -> int:
        """Only some lines have a gain, but all have a loss. This finds where the loss jumps.

        A few unlucky lines can start the range too early, so all of it is searched.
        """
        first, last = suspects[0].line, suspects[-1].line
        good = sorted(s.line for s in others if s.corpus == corpus and s.line < first)
        low = good[-min(len(good), 20)]
        table = self.run.lines.table(corpus, since=min(sample.step for sample in self._samples))
        near = (table["line"] >= low) & (table["line"] <= last)
        order = table["line"][near].argsort(kind="stable")
        lines, losses = table["line"][near][order], table["loss"][near][order]
        if len(lines) < FEWEST_LINES:
            return first
        # By ranks, the running sum falls over the good lines and rises over the bad ones.
        ranks = losses.argsort().argsort()
        sums = np.cumsum(ranks - ranks.mean())[:-1]
        before = np.arange(1, len(lines))
        return int(lines[np.argmin(sums / np.sqrt(before * (len(lines) - before))) + 1])
