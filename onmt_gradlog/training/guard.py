"""What happens at a step whose gradients are not finite."""

import enum
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ..util.messages import listed
from ..records.rows import Finding

# Replays the step, and returns where it went bad and its batch as text.
Explain = Callable[[], tuple[str, str]]


class Verdict(enum.Enum):
    UPDATE = enum.auto()
    SKIP = enum.auto()
    STOP = enum.auto()


@dataclass(frozen=True)
class Fault:
    hit: Mapping[str, int]  # For each parameter, how many of its values are not finite.
    # A loss scaler causes these on purpose, to find its scale, and skips the step itself.
    overflow: bool = False
    edits: Sequence[str] = ()  # The suspects, if the gradients were finite before the edits.


class Guard:
    """Its verdicts depend on the gradients alone, so all ranks reach the same ones."""

    def __init__(self, policy: str, max_skips: int) -> None:
        self._policy = policy
        self._max_skips = max_skips
        self._skips = 0
        self._reported = False
        self._recent: deque[str] = deque(maxlen=5)

    def passed(self, step: int, grad_norm: float) -> None:
        self._skips = 0
        self._recent.append(f"{grad_norm:.3g} (step {step})")

    def judge(
        self, step: int, fault: Fault, explain: Explain | None
    ) -> tuple[Verdict, Finding | None]:
        """`explain` is slow, so it is called only for a finding."""
        verdict = Verdict.SKIP
        if not fault.overflow:
            verdict = {"stop": Verdict.STOP, "continue": Verdict.UPDATE}.get(self._policy, verdict)
        self._skips += verdict is Verdict.SKIP
        at_limit = verdict is Verdict.SKIP and self._skips == self._max_skips
        if at_limit and self._policy != "continue":
            verdict = Verdict.STOP
        if not at_limit and (fault.overflow or self._reported):
            return verdict, None
        self._reported = True

        hit = listed(f"{name} ({count:,})" for name, count in fault.hit.items())
        lines = [f"NaN or infinite gradient values in {hit}."]
        origin, batch = explain() if explain and not fault.edits else ("", "")
        if fault.edits:
            origin = f"They were finite before the edits: look at {listed(fault.edits)}."
        recent = f"Recent gradient norms: {', '.join(self._recent) or 'none yet'}."
        lines += [origin, recent, self._outcome(verdict, fault, at_limit), batch]
        message = "\n".join(filter(None, lines))
        return verdict, Finding("nonfinite", step, next(iter(fault.hit)), message)

    def _outcome(self, verdict: Verdict, fault: Fault, at_limit: bool) -> str:
        cure = "Try a lower learning_rate or max_grad_norm, and check the batch for bad data."
        if at_limit:
            if fault.overflow:
                cure = "No loss scale has helped: try fp32, or a lower learning_rate."
            end = "training stops" if verdict is Verdict.STOP else "training goes on"
            return f"{self._skips} steps in a row were skipped (gradlog_max_skips); {end}. {cure}"
        outcome = {
            Verdict.STOP: "Training stops; gradlog_on_nonfinite: skip would drop such steps.",
            Verdict.SKIP: "This update is dropped, as later ones like it will be.",
            Verdict.UPDATE: "Training goes on, so these values now reach the weights.",
        }
        return f"{outcome[verdict]} {cure}"
