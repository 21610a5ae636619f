"""The text of `onmt-gradlog show`."""

import textwrap
from functools import partial

import pandas as pd

from ..util.messages import printable, shortened
from . import overview
from .comparison import Comparison, Member

_WIDTH = 100


def summary(runs: Comparison, parameters: bool = False) -> str:
    levels = {"Layers": "layer"} | (
        {"Groups": "group", "Parameters": "parameter"} if parameters else {}
    )
    blocks = _of_one(runs.only, levels) if runs.only else _of_several(runs, levels)
    return printable("\n\n".join(filter(None, blocks)))


def _of_one(member: Member, levels: dict[str, str]) -> list[str]:
    facts = {"Run": str(member.run.path), **overview.facts(member)}
    blocks = ["\n".join(f"{label + ':':<15}{text}" for label, text in facts.items())]
    blocks.append(_table("Validation", overview.validation(member)))
    for title, level in levels.items():
        step, table = overview.last_sample(member, level)
        hint = " (-parameters lists single ones)" * (len(levels) == 1)
        blocks.append(_table(f"{title} at step {step:,}{hint}", table))
    step, table = overview.last_states(member)
    return [*blocks, _table(f"States at step {step:,}", table), _findings(member, "Findings")]


def _of_several(runs: Comparison, levels: dict[str, str]) -> list[str]:
    differences = runs.differences().apply(lambda column: column.map(partial(shortened, limit=40)))
    blocks = [_table("Options that differ", differences) or "No recorded option differs."]
    blocks.append(_table("Results", overview.results(runs)))
    for title, level in levels.items():
        for column in ("grad norm", "update ratio"):
            table = overview.side_by_side(runs, level, column)
            blocks.append(_table(f"{title}: {column} at each run's last sample", table))
    return blocks + [_findings(member, f"Findings of {member.label}") for member in runs.members]


def _table(title: str, table: pd.DataFrame) -> str:
    return f"{title}\n{textwrap.indent(table.to_string(col_space=12), '  ')}" if len(table) else ""


def _findings(member: Member, title: str) -> str:
    findings = member.run.findings()
    lines = [f"{title}: {len(findings) or 'none'}"]
    for finding in findings:
        lines.append(f"  {finding.rule} at step {finding.step:,}: {finding.name}")
        lines += [
            textwrap.fill(line, _WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 4)
            for line in printable(finding.message).split("\n")
        ]
    return "\n".join(lines)
