"""The text of `onmt-gradlog show`."""

import textwrap
from collections.abc import Mapping

import pandas as pd

from ..store.reader import Run
from .overview import overview

_WIDTH = 100


def summary(run: Run) -> str:
    facts = {"Run": str(run.path), **overview(run, run.steps())}
    blocks = ["\n".join(f"{label + ':':<15}{text}" for label, text in facts.items())]

    norms = {
        "grad norm": run.scalars("grad", stat="norm"),
        "weight norm": run.scalars("weight", stat="norm"),
        "update ratio": run.scalars("update", stat="ratio"),
    }
    blocks.append(_table("Layers", {k: v[v["level"] != "slice"] for k, v in norms.items()}))
    states = run.scalars("state")
    shown = states[~states["name"].str.contains(".gate_", regex=False)]
    blocks.append(_table("States", {s: shown[shown["stat"] == s] for s in ("rms", "min", "max")}))

    findings = run.findings()
    lines = [f"Findings: {len(findings) or 'none'}"]
    for finding in findings:
        lines.append(f"  {finding.rule} at step {finding.step:,}: {finding.name}")
        lines += [
            textwrap.fill(line, _WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 4)
            for line in finding.message.splitlines()
        ]
    return "\n\n".join(filter(None, [*blocks, "\n".join(lines)]))


def _table(title: str, columns: Mapping[str, pd.DataFrame]) -> str:
    """Each name's values at the last sampled step."""
    filled = {label: frame for label, frame in columns.items() if len(frame)}
    if not filled:
        return ""
    step = max(frame["step"].max() for frame in filled.values())
    cells: dict[str, dict[str, str]] = {}
    for label, frame in filled.items():
        last = frame[frame["step"] == step]
        for name, value in zip(last["name"], last["value"], strict=True):
            cells.setdefault(name, {})[label] = f"{value:.3g}"
    rows = {f"{title} at step {step:,}": {label: label for label in filled}}
    rows |= {f"  {name}": row for name, row in cells.items()}
    width = max(map(len, rows))
    return "\n".join(
        name.ljust(width) + "".join(row.get(label, "-").rjust(14) for label in filled)
        for name, row in rows.items()
    )
