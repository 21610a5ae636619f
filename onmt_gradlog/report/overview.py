"""The facts and tables that head both the terminal summary and the page."""

import math

import numpy as np
import pandas as pd

from ..datatypes.metrics import lower_is_better
from .comparison import Comparison, Member

_COLUMNS = {
    "grad norm": ("grad", "norm"),
    "weight norm": ("weight", "norm"),
    "update ratio": ("update", "ratio"),
}


def facts(member: Member) -> dict[str, str]:
    info, steps = member.info, member.steps
    found = {"Steps": "none finished yet"}
    if len(steps) and member.is_trace:
        row, others = steps.iloc[-1], f", the last of {len(steps)}" * (len(steps) > 1)
        found = {"Checkpoint": f"{info.get('checkpoint')}, step {row['step']:,}{others}"}
        if row["tokens"]:
            found["Loss"] = f"{_number(row['loss'], 4)} per token, over {row['tokens']:,} tokens"
            found["Gradient norm"] = _number(row["grad_norm"], 4)
    elif len(steps):
        found["Steps"] = (
            f"{steps['step'].iloc[0]:,} to {steps['step'].iloc[-1]:,}; "
            f"{(steps['clip_factor'] < 1).sum():,} clipped, {steps['skipped'].sum():,} skipped"
        )
        for label, column in (("Loss", "loss"), ("Gradient norm", "grad_norm")):
            values = steps[column][np.isfinite(steps[column])]
            if len(values):
                found[label] = (
                    f"{values.iloc[0]:.4g} at first, {values.iloc[-1]:.4g} at last, "
                    f"{values.max():.4g} at most (step {steps['step'][values.idxmax()]:,})"
                ) + f"; not finite in {len(steps) - len(values):,} steps" * (
                    len(values) < len(steps)
                )
    if parameters := info.get("parameters"):
        sizes = {
            state: [math.prod(p["shape"]) for p in parameters if p["trainable"] == trainable]
            for state, trainable in (("trainable", True), ("frozen", False))
        }
        found["Parameters"] = ", ".join(
            f"{sum(own):,} {state} in {len(own)} tensors" for state, own in sizes.items()
        )
    if version := info["versions"].get(str(info["framework"])):
        found["Framework"] = f"{info['framework']} {version}"
    if isinstance(edits := info["options"].get("gradlog_edits"), list) and edits:
        found["Edits"] = ", ".join(str(e.get("use")) for e in edits if isinstance(e, dict))
    return found


def validation(member: Member) -> pd.DataFrame:
    """A row for each metric."""
    rows = {}
    for metric, scores in member.validation.groupby("metric", sort=False):
        lowest, highest = (
            scores.sort_values("value", ascending=ascending, kind="stable").iloc[0]
            for ascending in (True, False)
        )
        shown = {"last": scores.iloc[-1]}
        counts_down = lower_is_better(str(metric))
        if counts_down is None:
            shown |= {"lowest": lowest, "highest": highest}
        else:
            shown["best"] = lowest if counts_down else highest
        rows[metric] = {
            label: f"{_number(row['value'], 5)} (step {row['step']:,})"
            for label, row in shown.items()
        }
    return pd.DataFrame(rows).T.fillna("-")


def last_sample(member: Member, level: str) -> tuple[int, pd.DataFrame]:
    """The last sampled step, and its table, with the largest gradient first."""
    tables = {label: member.scalars(*source, level) for label, source in _COLUMNS.items()}
    counts = {
        label: member.scalars(kind, "nonfinite", level) for label, (kind, _) in _COLUMNS.items()
    }
    step = max((t.index[-1] for t in (*tables.values(), *counts.values()) if len(t)), default=0)
    columns = {}
    for label, table in tables.items():
        values, bad = (own.reindex([step]).iloc[0].dropna() for own in (table, counts[label]))
        if len(column := pd.Series(math.inf, bad.index[bad > 0]).combine_first(values)):
            columns[label] = column
    table = pd.DataFrame(columns)
    return step, _as_text(table.sort_values(list(columns), ascending=False) if columns else table)


def last_states(member: Member) -> tuple[int, pd.DataFrame]:
    """Without gates and heads, which are many."""
    tables = {
        stat: member.scalars("state", stat, "state") for stat in ("rms", "min", "max", "nonfinite")
    }
    if tables["nonfinite"].empty:
        return 0, pd.DataFrame()
    step = tables["nonfinite"].index[-1]
    table = pd.DataFrame({stat: own.reindex([step]).iloc[0] for stat, own in tables.items()})
    table = table.reindex(tables["nonfinite"].columns).dropna(how="all")
    table.loc[table.pop("nonfinite") > 0] = math.inf
    return step, _as_text(table[~table.index.str.contains(r"\.(?:gate_\w|head\d+)$")])


def results(runs: Comparison) -> pd.DataFrame:
    """A column for each run: how far it got, and how well."""
    columns = {}
    for member in runs.members:
        steps, scores = (
            member.steps,
            member.validation.groupby("metric", sort=False)["value"].last(),
        )
        column = {"steps": f"{steps['step'].iloc[-1]:,}" if len(steps) else "0"}
        column |= {f"last {metric}": _number(value, 5) for metric, value in scores.items()}
        recent = steps.tail(max(1, len(steps) // 10))
        for label, name in (("loss", "loss"), ("gradient norm", "grad_norm")):
            if steps[name].notna().any():
                column[f"median {label}, last tenth"] = _number(recent[name].median(), 4)
        column["steps clipped"] = f"{(steps['clip_factor'] < 1).sum():,}"
        column["findings"] = f"{len(member.run.findings()):,}"
        columns[member.label] = column
    return pd.DataFrame(columns).fillna("-")


def side_by_side(runs: Comparison, level: str, column: str) -> pd.DataFrame:
    """One column of `last_sample`, for each run that has it."""
    tables = {member.label: last_sample(member, level)[1] for member in runs.members}
    having = {label: table[column] for label, table in tables.items() if column in table}
    return pd.concat(having, axis=1, sort=False).fillna("-") if having else pd.DataFrame()


def _number(value: float, digits: int) -> str:
    return f"{value:.{digits}g}" if math.isfinite(value) else "not finite"


def _as_text(table: pd.DataFrame) -> pd.DataFrame:
    cells = [
        ["-" if math.isnan(v) else _number(v, 3) for v in row] for row in table.to_numpy(float)
    ]
    return pd.DataFrame(cells, table.index, table.columns).rename_axis(None)
