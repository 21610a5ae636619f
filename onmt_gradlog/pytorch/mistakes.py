"""Mistakes that only a hand-written loop can make."""

import math
from collections.abc import Collection, Iterator, Mapping

from ..capture.parameters import Parameters
from ..diagnose.parameter_rules import not_optimized, unheld
from ..measure.statistics import summarize
from ..records.rows import Finding, StepRow
from ..util.messages import logger

STILL_STEPS = 100
CEILING_STEPS = 5


class Untrained:
    """Another optimizer may hold what this one does not, so only weights that stay put count."""

    def __init__(self, parameters: Parameters, first_step: int) -> None:
        self._parameters = parameters
        self._first_step = first_step
        self._before = self._look(unheld(parameters))

    def findings(self, held_elsewhere: Collection[int]) -> Iterator[Finding]:
        tensors, before, self._before = self._parameters.tensors, self._before, {}
        names = [n for n in unheld(self._parameters) if n in before]
        now = self._look([name for name in names if id(tensors[name]) not in held_elsewhere])
        return not_optimized(self._first_step, [name for name in now if now[name] == before[name]])

    def _look(self, names: list[str]) -> dict[str, list[float]]:
        table = summarize([self._parameters.tensors[name] for name in names]).table
        return dict(zip(names, table.tolist(), strict=True))


class OwnClipping:
    """A loop that clips before the step leaves different gradients with one and the same norm."""

    def __init__(self) -> None:
        self._ceiling = 0.0
        self._seen: set[object] = set()

    def after_step(self, row: StepRow, norms: Mapping[str, float]) -> None:
        if len(self._seen) >= CEILING_STEPS or not row.grad_norm > 0:
            return
        if math.isclose(row.grad_norm, self._ceiling, rel_tol=5e-5):
            self._seen.add(tuple(norms.values()) if len(norms) > 1 else row.step)
        elif row.grad_norm > self._ceiling:
            self._ceiling, self._seen = row.grad_norm, set()
        if len(self._seen) >= CEILING_STEPS:
            logger.warning(
                "gradlog: the gradient norm keeps sitting at %.4g, so the loop seems to clip "
                "before the step, and grad is the clipped gradient. To record the true one, drop "
                "that call and pass max_grad_norm to watch",
                self._ceiling,
            )
