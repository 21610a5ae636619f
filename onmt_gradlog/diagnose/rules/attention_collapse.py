"""The rule `attention_collapse`."""

import math
from collections.abc import Iterator

from ...datatypes.rows import Finding
from ...datatypes.states import ATTENTION
from ...util.messages import as_sentence, listed
from ..facts import AttentionPeaks, StepFacts
from ..rule import Rule, RunContext
from ..streaks import Streak


class AttentionCollapse(Rule):
    """Fires when, in every sampled sentence, one source token gets nearly all the attention."""

    name = "attention_collapse"
    title = "Attention always looks at one token"

    SHARE = 0.95
    PATIENCE = 3

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._has_collapsed = Streak(self.PATIENCE)

    def after_step(self, facts: StepFacts) -> Iterator[Finding]:
        found = facts.get(AttentionPeaks)
        if found and self._has_collapsed.update(self._is_collapsed(found)):
            yield self._finding(facts, f"For {self.PATIENCE} samples", found)

    def on_checkpoint(self, facts: StepFacts) -> Iterator[Finding]:
        found = facts.get(AttentionPeaks)
        if found and self._is_collapsed(found):
            yield self._finding(facts, "In these sentences", found)

    def _is_collapsed(self, found: AttentionPeaks) -> bool:
        return all(peak.share > self.SHARE for peak in found.peaks)

    def _finding(self, facts: StepFacts, when: str, found: AttentionPeaks) -> Finding:
        cure = self.advice.smaller_steps()
        is_rnn = self.advice.value("decoder_type") == "rnn"
        if is_rnn and self.advice.value("global_attention") != "mlp":
            cure += "; global_attention: mlp may help too"
        percent = math.floor(100 * min(found.peaks[0].share, 0.999))
        return self.finding(
            facts.row.step,
            ATTENTION.name,
            "Attention has collapsed onto one source token, so it aligns nothing.",
            f"{when}, all the target words of each sentence put over {percent}% of their "
            f"attention on one source token (now {listed(repr(p.token) for p in found.peaks)}), "
            f"so attention aligns nothing. {as_sentence(cure)}",
        )
