"""Runs the rules, and reports what they find."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from ..datatypes.rows import Finding, StepRow
from ..diagnose.facts import StepFacts
from ..diagnose.rule import Rule, RunContext
from ..diagnose.rules import RULES
from ..util.messages import logger
from .destination import Destination
from .failure_boundary import FailureBoundary


class Diagnosis:
    """It has no rules until `start`, which only the writing rank calls."""

    def __init__(self, run: RunContext, destination: Destination, boundary: FailureBoundary):
        self.run = run
        self._destination = destination
        self._boundary = boundary
        self._rules: list[Rule] = []
        self._reported: set[tuple[str, str]] = set()

    def start(self, findings: Sequence[Finding] = (), steps: Iterable[StepRow] = ()) -> None:
        """A resume gives the findings and the healthy steps of the launches that it continues."""
        self._rules = [rule(self.run) for rule in RULES]
        self.run.findings += findings
        self._reported = {(finding.rule, finding.name) for finding in findings}
        with_memory = self._overriding("remember")
        for row in steps:
            for rule in with_memory:
                rule.remember(row)

    def wants_replay(self, row: StepRow) -> bool:
        wanted: list[bool] = []
        for rule in self._overriding("wants_replay"):
            self._attempt(rule, lambda rule: wanted.append(rule.wants_replay(row)), is_last=False)
        return any(wanted)

    def after_step(self, facts: StepFacts) -> None:
        def judge(rule: Rule) -> None:
            rule.remember(facts.row)
            self._report(rule, rule.after_step(facts))

        if self._rules:
            self._boundary.attempt("the history for findings", lambda: self.run.add_step(facts))
        for rule in self._rules:
            self._attempt(rule, judge)

    def on_event(self, step: int, event: object) -> None:
        for rule in self._overriding("on_event"):
            self._attempt(rule, lambda rule: self._report(rule, rule.on_event(step, event)))

    def on_checkpoint(self, facts: StepFacts) -> None:
        """Where values are not finite, the other rules would only describe the wreckage."""
        for rule in self._rules:
            self._report(rule, rule.on_checkpoint(facts))
            if self.run.first_finding("nonfinite"):
                return

    def _overriding(self, method: str) -> list[Rule]:
        plain = getattr(Rule, method)
        return [rule for rule in self._rules if getattr(type(rule), method) is not plain]

    def _attempt(self, rule: Rule, action: Callable[[Rule], object], is_last: bool = True) -> None:
        self._boundary.attempt(f"the rule {rule.name}", partial(action, rule), is_last)

    def _report(self, rule: Rule, findings: Iterable[Finding]) -> None:
        for finding in findings:
            if rule.repeats or (finding.rule, finding.name) not in self._reported:
                self._reported.add((finding.rule, finding.name))
                self.run.findings.append(finding)
                logger.warning("gradlog finding: %s", finding)
                self._store(finding)

    def _store(self, finding: Finding) -> None:
        self._destination.write(lambda writer: writer.write_finding(finding))
