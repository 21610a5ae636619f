"""Puts the sections, plotly and our script into one file that needs no network."""

import json
from collections.abc import Sequence
from html import escape
from importlib.resources import files
from string import Template
from typing import Any

from plotly.offline import get_plotlyjs

from ..datatypes.rows import Finding
from ..errors import UsageError
from ..util.messages import printable
from . import overview, sections
from .comparison import Comparison
from .sections import Chart, Section
from .viewer import Viewer

MAX_FINDINGS = 200
_VIEWER = Section(
    "viewer", "Sentences", "", needs=("set log_hidden_states", "a line that is not empty")
)


def render(
    subject: Any, steps: Sequence[int] | None = None, lines: Sequence[range] | None = None
) -> str:
    """`steps` and `lines` choose what the sentence viewer holds."""
    runs = Comparison.of(subject)
    if not runs.only and (steps or lines):
        raise UsageError("-steps and -lines choose the sentences of one run; a comparison has none")
    viewer = Viewer(runs.only, steps, lines).data() if runs.only else None
    findings = [(member.label, own) for member in runs.members for own in member.run.findings()]
    marks = sorted({finding.step for _, finding in findings[:MAX_FINDINGS]}) if runs.only else []
    leading, main = sections.leading(runs), sections.main(runs, marks)
    is_trace = all(member.is_trace for member in runs.members)

    body = [_facts(runs), *map(_section, leading), _findings(runs, findings, is_trace)]
    main += [_VIEWER] * bool(runs.only and not viewer)
    missing = {s.id: s.needs[is_trace] for s in main if s.is_empty and s.needs[is_trace]}
    for section in main:
        if not section.is_empty:
            body.append(_section(section))
        elif section.id in missing and not is_trace:
            body.append(_frame(section, f"<p>Not recorded: {missing[section.id]}.</p>"))
    body += [_asset("viewer.html")] * bool(viewer)
    if is_trace and missing:
        wants = (f"{s.title.lower()} ({missing[s.id]})" for s in main if s.id in missing)
        body.append(f'<p id="missing">Not traced: {"; ".join(wants)}.</p>')

    data = {"charts": [vars(chart) for s in main for chart in s.charts], "viewer": viewer}
    folder = runs.members[0].run.path.resolve().parent.parent
    return Template(_asset("page.html")).substitute(
        heading=_text(runs.title),
        title=_text(f"{runs.title} · {folder}"),
        style=_asset("page.css"),
        body="\n".join(body),
        # With no "<" left in the data, no token can close its script element.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        plotly=get_plotlyjs(),
        script=_asset("charts.js") + _asset("viewer.js"),
    )


def _facts(runs: Comparison) -> str:
    facts = overview.facts(runs.only) if runs.only else {}
    rows = (f"<dt>{label}</dt><dd>{_text(text)}</dd>" for label, text in facts.items())
    return f'<dl id="overview">{"".join(rows)}</dl>'


def _findings(runs: Comparison, findings: Sequence[tuple[str, Finding]], is_trace: bool) -> str:
    cards = [
        f"<article><strong>{_text('' if runs.only else f'{label}: ')}"
        f"{_text(f'{own.rule} at step {own.step}: {own.name}')}</strong>"
        f'<div tabindex="0">{_text(own.message)}</div></article>'
        for label, own in findings[:MAX_FINDINGS]
    ]
    if more := len(findings) - len(cards):
        cards.append(f"<p>And {more:,} more, which onmt-gradlog show lists.</p>")
    none = "None: no rule fired on what was recorded."
    if is_trace:
        was_judged = all(member.info["config"] for member in runs.members)
        none = (
            "None, from the rules that need no history."
            if was_judged
            else "No rule ran on this trace."
        )
    return _frame(Section("findings", "Findings", ""), "".join(cards) or f"<p>{none}</p>")


def _section(section: Section) -> str:
    parts = [f"<p>{section.reading}</p>"]
    if section.charts:
        parts.append(
            f'<div class="row">{"".join(_chart(section, c) for c in section.charts)}</div>'
        )
    for caption, table in section.tables.items():
        cells = table.rename(index=printable, columns=printable).apply(lambda c: c.map(printable))
        html = f'<div class="scroll" tabindex="0">{cells.to_html(border=0)}</div>'
        if len(table):
            parts.append(
                f"<details><summary>{caption}</summary>{html}</details>" if caption else html
            )
    if section.is_empty:
        parts.append("<p>None.</p>")
    return _frame(section, "".join(parts))


def _frame(section: Section, content: str) -> str:
    return f'<section id="{section.id}"><h2>{section.title}</h2>{content}</section>'


def _chart(section: Section, chart: Chart) -> str:
    menus = "".join(
        f"<label{' hidden' * (len(values) < 2)}>{name.capitalize()} "
        f'<select id="{section.id}-{name}">'
        + "".join(f'<option value="{value}">{value}</option>' for value in values)
        + "</select></label>"
        for name, values in chart.menus.items()
    )
    return f'<figure>{menus}<div class="scroll"><div id="{chart.id}"></div></div></figure>'


def _text(text: str) -> str:
    return escape(printable(text))


def _asset(name: str) -> str:
    return files(__package__).joinpath("assets", name).read_text(encoding="utf-8")
