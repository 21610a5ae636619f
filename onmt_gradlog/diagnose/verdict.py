"""From all the findings of a run to its likeliest cause."""

from collections.abc import Sequence
from typing import NamedTuple

from ..datatypes.rows import Finding
from ..util.messages import counted, printable
from .rules import RULES

_RULES = {rule.name: rule for rule in RULES}


class Problem(NamedTuple):
    """A finding, with those that are its effects or that repeat it."""

    cause: Finding
    effects: list[Finding]


def title_of(finding: Finding) -> str:
    """A later release may know a rule that this one does not."""
    return _RULES[finding.rule].title if finding.rule in _RULES else finding.rule


def problems(findings: Sequence[Finding]) -> list[Problem]:
    """The likeliest cause of the run's trouble comes first."""
    places = {name: place for place, name in enumerate(_RULES)}
    in_order = sorted(findings, key=lambda one: (places.get(one.rule, len(places)), one.step))
    causes = [one for one in in_order if not _is_effect(one, in_order)]
    found: list[Problem] = []
    for finding in [*causes, *(one for one in in_order if one not in causes)]:
        for cause, effects in found:
            repeats = (finding.rule, finding.name) == (cause.rule, cause.name)
            if repeats or any(_explains(earlier, finding) for earlier in (cause, *effects)):
                effects.append(finding)
                break
        else:
            found.append(Problem(finding, []))
    return [Problem(cause, sorted(effects, key=lambda one: one.step)) for cause, effects in found]


def verdict(findings: Sequence[Finding], checked: str) -> str:
    """`checked` is the sentence for a run without findings."""
    found = problems(findings)
    if not found:
        return checked
    cause = found[0].cause
    text = cause.summary or f"{title_of(cause)}, at step {cause.step:,} ({cause.name})."
    if len(found) > 1:
        verb = "is" if len(found) == 2 else "are"
        text += f" There {verb} also {counted(len(found) - 1, 'other problem')}."
    return printable(text)


def _is_effect(finding: Finding, in_order: Sequence[Finding]) -> bool:
    """If two findings explain each other, the one that comes first is the cause."""
    place = in_order.index(finding)
    earlier, later = in_order[:place], in_order[place + 1 :]
    if any(_explains(other, finding) for other in earlier):
        return True
    return any(_explains(other, finding) and not _explains(finding, other) for other in later)


def _explains(cause: Finding, effect: Finding) -> bool:
    return cause.rule in _RULES and _RULES[cause.rule].is_cause(cause, effect)
