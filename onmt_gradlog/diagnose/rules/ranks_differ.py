"""The rule `ranks_differ`."""

from collections.abc import Iterator

from ...datatypes.rows import Finding
from ...util.messages import listed
from ..facts import StepFacts, UnequalWeights
from ..rule import EFFECTS_OF_LARGE_STEPS, Rule


class RanksDiffer(Rule):
    """Fires when the ranks of a data-parallel job hold different weights."""

    name = "ranks_differ"
    title = "The ranks hold different weights"
    explains = (*EFFECTS_OF_LARGE_STEPS, "diverging")

    def after_step(self, facts: StepFacts) -> Iterator[Finding]:
        found = facts.get(UnequalWeights)
        if found is None:
            return
        cure = (
            "Give every rank the same starting weights, and run each forward pass through "
            "DistributedDataParallel and not through its .module."
        )
        if self.run.terms.translates:
            cure = (
                "Each rank makes its own starting weights, so they need the same seed, which must "
                f"be over 0 (now {self.advice.setting('seed')})."
            )
        yield self.finding(
            facts.row.step,
            "model",
            "The ranks hold different weights, so they do not train one model.",
            f"The norms of {found.parameter} on the ranks are "
            f"{listed(f'{norm:.7g}' for norm in found.norms)}, and should be equal. {cure}",
        )
