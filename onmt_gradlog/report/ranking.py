"""Which of several runs did best, and whether their scores can be compared at all."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

import pandas as pd

from ..datatypes.metrics import lower_is_better
from ..util.messages import in_words
from .comparison import Comparison, Member
from .wording import fitted, number


class Measure(NamedTuple):
    """One number for each run. It is None for a run that lacks it."""

    name: str
    value: Callable[[Member], float | None]
    counts_down: bool | None  # None if neither end is better.


def verdict(runs: Comparison) -> str:
    """One sentence on which setting is better, or on why that cannot be said."""
    measure = next((m for m in _measures(runs) if _can_rank(runs, m)), None)
    if measure is None:
        return "These runs have no score in common, so none can be called better."
    if different_data(runs):
        return "These runs were scored on different data, so none can be called better."
    values = {label: _values(family, measure) for label, family in runs.families.items()}
    best, *others = _ranked(runs, measure)
    if not others:
        low, high = number(min(values[best])), number(max(values[best]))
        return f"These runs are one group, and their {measure.name} ranges from {low} to {high}."
    second = others[0]
    first_mean, second_mean = fmean(values[best]), fmean(values[second])
    if first_mean == second_mean:
        return f"{best} and {second} are equal, with a {measure.name} of {number(first_mean)}."
    gap = abs(first_mean - second_mean)
    spread = max(max(values[label]) - min(values[label]) for label in (best, second))
    if math.isfinite(gap) and gap <= spread:
        return (
            f"The seeds differ more than the settings: the {measure.name} varies by "
            f"{number(spread)} between seeds, but by only {number(gap)} between {best} and "
            f"{second}."
        )
    caveat = "" if runs.are_traces else _caveat(runs.families[best], runs.families[second])
    return (
        f"{best} is {'best' if others[1:] else 'better'}: its {measure.name} is "
        f"{number(first_mean)}, against {number(second_mean)} for {second}{caveat}."
    )


def _caveat(best: Sequence[Member], second: Sequence[Member]) -> str:
    """A clause that says why the better runs may not have the better setting."""
    best_steps, second_steps = (max(map(_last_step, family)) for family in (best, second))
    if best_steps > second_steps:
        return f", though it has trained longer: to step {best_steps:,}, against {second_steps:,}"
    if len(best) == len(second) == 1:
        return ", though from only one seed each"
    return ""


def _last_step(member: Member) -> int:
    return int(max(member.steps["step"], default=0))


def different_data(runs: Comparison) -> str:
    """A warning that names the files, or nothing if all the runs were scored on the same."""
    files = list(dict.fromkeys(filter(None, map(_scored_on, runs.members))))
    if len(files) < 2:
        return ""
    return f"Warning: the scores come from different files: {'; '.join(files)}."


def results(runs: Comparison) -> pd.DataFrame:
    """A column for each run, and one for the mean of each family of several."""
    headings = {}
    for label, family in runs.families.items():
        headings[label] = family[0].label if len(family) == 1 else f"mean of {label}"
    rows: dict[str, dict[str, str]] = {"steps": {}}
    for member in runs.members:
        rows["steps"][member.label] = f"{_last_step(member):,}"
    for measure in _measures(runs):
        row = {m.label: number(v) for m in runs.members if (v := measure.value(m)) is not None}
        for label, family in runs.families.items():
            if len(values := _values(family, measure)) > 1:
                row[headings[label]] = number(fmean(values))
        if len(runs.families) > 1 and _can_rank(runs, measure) and not different_data(runs):
            best, second, *_ = (headings[label] for label in _ranked(runs, measure))
            if row[best] != row[second]:
                row[best] += " (best)"
        if row:
            rows[measure.name] = row
    if not runs.are_traces:
        rows["steps clipped"] = {
            member.label: f"{(member.steps['clip_factor'] < 1).sum():,}" for member in runs.members
        }
    rows["findings"] = {member.label: f"{len(member.findings):,}" for member in runs.members}
    columns = dict.fromkeys([*(member.label for member in runs.members), *headings.values()])
    table = pd.DataFrame(rows).T.reindex(columns=list(columns)).fillna("-")
    return table.rename(columns=lambda heading: fitted(heading, 50))


def _measures(runs: Comparison) -> list[Measure]:
    """The one that should decide comes first."""

    def last_score(metric: str) -> Callable[[Member], float | None]:
        return lambda member: next(iter(member.scores(metric).tail(1)), None)

    def late_median(column: str) -> Callable[[Member], float | None]:
        def value(member: Member) -> float | None:
            values = member.step_values(column).fillna(math.inf)
            count = 1 if member.is_trace else max(1, len(values) // 10)
            return float(values.tail(count).median()) if len(values) else None

        return value

    late = "{}" if runs.are_traces else "late training {}"
    return [
        *(Measure(f"last validation {m}", last_score(m), lower_is_better(m)) for m in runs.metrics),
        Measure(late.format("loss"), late_median("loss"), counts_down=True),
        Measure(late.format("gradient norm"), late_median("grad_norm"), counts_down=None),
    ]


def _can_rank(runs: Comparison, measure: Measure) -> bool:
    has_values = all(measure.value(member) is not None for member in runs.members)
    return has_values and measure.counts_down is not None


def _values(family: Sequence[Member], measure: Measure) -> list[float]:
    return [value for value in map(measure.value, family) if value is not None]


def _ranked(runs: Comparison, measure: Measure) -> list[str]:
    """The labels of the families, best first. One whose mean is not finite comes last."""

    def badness(label: str) -> float:
        mean = fmean(_values(runs.families[label], measure))
        if not math.isfinite(mean):
            return math.inf
        return mean if measure.counts_down else -mean

    return sorted(runs.families, key=badness)


def _scored_on(member: Member) -> str:
    config = member.info["config"]
    paths = [config.get(key) for key in ("data.valid.path_src", "data.valid.path_tgt", "data")]
    if member.is_trace:
        paths = list(member.info.get("text", []))
    elif member.validation.empty:
        return ""
    return in_words([fitted(str(path), 60) for path in paths if path])
