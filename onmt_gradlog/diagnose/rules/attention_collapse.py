"""The rule `attention_collapse`."""

import math
from collections.abc import Iterator

from ...datatypes.findings import Finding
from ...datatypes.states import ATTENTION
from ...util.messages import listed
from ..facts import AttentionPeaks, Facts
from ..rule import Rule, Trouble


class AttentionCollapse(Rule):
    """In every sampled sentence of 4 tokens or more, one source token gets over {SHARE:.0%} of
    all the attention."""

    name = "attention_collapse"
    title = "Attention always looks at one token"
    needs = (AttentionPeaks,)
    sign_of = Trouble.SATURATION

    SHARE = 0.95
    PATIENCE = 3

    def judge(self, facts: Facts) -> Iterator[Finding]:
        peaks = facts[AttentionPeaks].peaks
        if self.persists(all(peak.share > self.SHARE for peak in peaks)):
            percent = math.floor(100 * min(peaks[0].share, 0.999))
            yield self.finding(
                facts.step,
                ATTENTION.name,
                "Attention has collapsed onto one source token, so it aligns nothing.",
                f"All the target words of each sampled sentence put over {percent}% of their "
                f"attention on one source token (now {listed(repr(p.token) for p in peaks)}), so "
                "attention aligns nothing.",
                self.advice.lower_rate(),
                share=peaks[0].share,
            )
