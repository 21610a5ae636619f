"""What happens at a step whose gradients, or whose loss, are not finite."""

import enum
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ..datatypes.rows import Finding, StepRow
from ..diagnose.advice import Advice
from ..diagnose.evidence import Evidence
from ..util.messages import listed

SMALLEST_SCALE = 1e-4  # Where fairseq gives up too.
QUIET_STEPS = 100  # After a finding of a bad loss, which does not end a run and can recur.
MANY_PARAMETERS = 4


class Verdict(enum.Enum):
    UPDATE = enum.auto()
    SKIP = enum.auto()
    STOP = enum.auto()


@dataclass(frozen=True)
class Fault:
    hit: Mapping[str, int]  # For each parameter, how many of its values are not finite.
    # A loss scaler causes these on purpose, to find its scale, and skips the step itself.
    overflow: bool = False
    loss_is_bad: bool = False  # No scale can cause that.
    edits: Sequence[str] = ()  # The suspects, if the gradients were finite before the edits.


class Guard:
    """It depends only on what the ranks agree on, so they all reach the same verdicts."""

    def __init__(self, policy: str, max_skips: int, advice: Advice) -> None:
        self._policy = policy
        self._max_skips = max_skips
        self._advice = advice
        self._skips = 0
        self._reported = self._collapsed = False
        self._quiet_until = 0
        self._recent: deque[tuple[float, int]] = deque(maxlen=5)

    def passed(self, row: StepRow) -> None:
        self._skips = 0
        self._recent.append((row.grad_norm, row.step))

    def judge(
        self, row: StepRow, fault: Fault, explain: Callable[[], Evidence | None]
    ) -> tuple[Verdict, Finding | None]:
        """`explain` is slow, so it is called only for a finding."""
        verdict = Verdict.SKIP if fault.hit else Verdict.UPDATE
        if fault.hit and not fault.overflow:
            verdict = {"stop": Verdict.STOP, "continue": Verdict.UPDATE}.get(self._policy, verdict)
        self._skips += verdict is Verdict.SKIP
        at_limit = verdict is Verdict.SKIP and self._skips == self._max_skips
        # The scaler is about to halve it.
        collapses = fault.overflow and row.loss_scale < 2 * SMALLEST_SCALE and not self._collapsed
        if (at_limit or collapses) and self._policy != "continue":
            verdict = Verdict.STOP

        if fault.hit and not fault.overflow:
            is_news, self._reported = not self._reported, True
        elif is_news := fault.loss_is_bad and row.step >= self._quiet_until:
            self._quiet_until = row.step + QUIET_STEPS
        if not (is_news or at_limit or collapses):
            return verdict, None
        self._collapsed |= collapses
        outcome = self._outcome(row, verdict, fault, at_limit, collapses)
        evidence = None if fault.edits else explain()
        rule = "scale_collapse" if collapses else "nonfinite"
        return verdict, self._finding(rule, row.step, fault, evidence, outcome)

    def _finding(
        self, rule: str, step: int, fault: Fault, evidence: Evidence | None, outcome: str
    ) -> Finding:
        name, facts = next(iter(fault.hit), "loss"), []
        if fault.hit:
            hit = listed(f"{name} ({count:,})" for name, count in fault.hit.items())
            facts.append(f"NaN or infinite gradient values in {hit}.")
        if fault.loss_is_bad:
            facts.append("The loss itself is not finite.")
        if fault.edits:
            facts.append(f"They were finite before the edits: look at {listed(fault.edits)}.")
        elif evidence and evidence.place:
            leads = not 0 < len(fault.hit) < MANY_PARAMETERS
            name = evidence.culprit if leads else name
            origin = f"In a replay, the first to go bad was {evidence.place}."
            facts.insert(0 if leads else len(facts), origin)
        elif evidence and fault.hit and not evidence.failed:
            facts.append(
                "In a replay every module's forward and backward output was finite, so the fault "
                "is in the gradient of these parameters themselves, in a hook on them, or in a "
                "term of the loss beyond its criterion."
            )
        evidence = evidence or Evidence()
        recent = ", ".join(f"{norm:.3g} (step {step})" for norm, step in self._recent)
        facts += [*evidence.caveats, f"Recent gradient norms: {recent or 'none yet'}."]
        if 0 < 2 * len(evidence.suspects) <= len(evidence.batch):
            cure = "Only some lines are at fault: look at their text and their word vectors."
        else:
            cure = f"Check the batch for bad data, and {self._advice.smaller_steps()}."
        facts += [f"{outcome} {cure}", *evidence.listing("The lines at fault:")]
        return Finding(rule, step, name, "\n".join(facts), evidence.lines)

    def _outcome(
        self, row: StepRow, verdict: Verdict, fault: Fault, at_limit: bool, collapses: bool
    ) -> str:
        end = "training stops" if verdict is Verdict.STOP else "training goes on"
        no_scale = " No loss scale has helped: try fp32." * fault.overflow
        if collapses:
            return (
                f"The loss scale has fallen to {row.loss_scale / 2:.2g}, where fp16 gradients "
                f"underflow to 0; {end}.{no_scale}"
            )
        if at_limit:
            return (
                f"{self._skips} steps in a row were skipped (gradlog_max_skips); {end}.{no_scale}"
            )
        if fault.overflow:
            return (
                "The loss scaler skips this step, so the weights are safe and training goes on. "
                "But each such step halves the scale."
            )
        if not fault.hit:
            return "The gradients are finite, so training goes on."
        return {
            Verdict.STOP: "Training stops; gradlog_on_nonfinite: skip would drop such steps.",
            Verdict.SKIP: "This update is dropped, as later ones like it will be.",
            Verdict.UPDATE: "Training goes on, so these values now reach the weights.",
        }[verdict]
