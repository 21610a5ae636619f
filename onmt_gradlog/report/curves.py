"""Curves over steps, thinned so that their size is bounded and spikes survive."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from . import style
from .comparison import Comparison, Member
from .style import Figure

BUCKETS = 1000
TITLES = {
    "loss": "Loss",
    "grad_norm": "Gradient norm",
    "clip_factor": "Clip factor",
    "learning_rate": "Learning rate",
    "loss_scale": "Loss scale",
}


def step_curve(runs: Comparison, column: str, marks: Sequence[int] = ()) -> Figure | None:
    """`marks` are the steps of findings."""

    def values(member: Member) -> pd.Series:
        steps = member.steps.drop_duplicates("step").set_index("step")
        own = (
            pd.to_numeric(steps[column], errors="coerce")
            if column in steps
            else pd.Series(dtype=float)
        )
        # A loop that never tells its loss has NaN there too.
        return own if own.notna().any() or steps["tokens"].any() else own[:0]

    return curve(runs, values, TITLES.get(column, column), marks)


def validation_curve(runs: Comparison, metric: str) -> Figure | None:
    def values(member: Member) -> pd.Series:
        rows = member.validation[member.validation["metric"] == metric]
        return rows.drop_duplicates("step", keep="last").set_index("step")["value"]

    return curve(runs, values, f"Validation {metric}")


def curve(
    runs: Comparison, values: Callable[[Member], pd.Series], title: str, marks: Sequence[int] = ()
) -> Figure | None:
    tables = by_family(runs, values)
    if not tables:
        return None
    data = [trace for own in tables.items() for trace in family_traces(runs, *own, BUCKETS)]
    everything = np.concatenate([table.to_numpy(float).ravel() for table in tables.values()])
    yaxis = style.value_axis(everything)
    for kind, steps in _off_the_scale(runs, values, is_log="type" in yaxis).items():
        data.append(style.special_marks(kind, steps))
    has_legend = not runs.only or any(trace.get("meta") == "mark" for trace in data)
    line = {"color": style.FINDING, "width": 1, "dash": "dot"}
    return style.figure(
        data,
        height=260 + 22 * (len(tables) if has_legend else 0),
        **style.heading(title),
        xaxis=style.whole_axis("step", np.concatenate([table.index for table in tables.values()])),
        yaxis=yaxis,
        **style.MARK_AXIS,
        showlegend=has_legend,
        shapes=[
            {"type": "line", "x0": x, "x1": x, "y0": 0, "y1": 1, "yref": "paper", "line": line}
            for x in marks
        ],
    )


def small_multiples(runs: Comparison, kind: str, stat: str, level: str) -> Figure | None:
    """A panel for each layer or parameter, in which the families can be told apart."""
    tables = {member: member.scalars(kind, stat, level) for member in runs.members}
    names = list({name: None for table in tables.values() for name in table})
    if not names:
        return None
    columns = min(3, len(names))
    rows, layout, titles = math.ceil(len(names) / columns), {}, []
    data: list[Any] = []
    for number, name in enumerate(names, 1):
        suffix = str(number) if number > 1 else ""
        families = by_family(runs, lambda m, name=name: tables[m].get(name, pd.Series(dtype=float)))  # type: ignore[misc]
        for label, table in families.items():
            is_first = not any(trace.get("legendgroup") == label for trace in data)
            for trace in family_traces(runs, label, table, buckets=150):
                trace["showlegend"] &= is_first
                data.append(trace | {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}", "meta": name})
        steps = np.concatenate([table.index for table in families.values()])
        values = np.concatenate([table.to_numpy(float).ravel() for table in families.values()])
        layout[f"xaxis{suffix}"] = style.whole_axis("step" * (number > len(names) - columns), steps)
        layout[f"yaxis{suffix}"] = style.value_axis(values)
        place = {"xref": f"x{suffix} domain", "yref": f"y{suffix} domain", "x": 0, "y": 1}
        titles.append(
            {"text": style.literal(name), "showarrow": False, "yanchor": "bottom", **place}
        )
    grid = {"rows": rows, "columns": columns, "pattern": "independent", "xgap": 0.2, "ygap": 0.35}
    return style.figure(
        data,
        90 + 190 * rows,
        270 * columns,
        grid=grid,
        annotations=titles,
        showlegend=True,
        **layout,
    )


def by_family(runs: Comparison, values: Callable[[Member], pd.Series]) -> dict[str, pd.DataFrame]:
    """For each family that has values, a column for each of its runs."""
    tables = {}
    for label, members in runs.families.items():
        if own := [series.astype(float) for series in map(values, members) if len(series)]:
            tables[label] = pd.concat(own, axis=1).sort_index()
    return tables


def family_traces(
    runs: Comparison, label: str, table: pd.DataFrame, buckets: int
) -> list[dict[str, Any]]:
    """Its mean, and its range if it has several runs."""
    mean = table.mean(axis=1).to_numpy()
    kept = extremes(mean, buckets)
    colour, x = style.colour(list(runs.families).index(label)), table.index[kept].tolist()
    shared = {"type": "scatter", "legendgroup": label, "x": x}
    is_sparse = np.isfinite(mean).sum() <= 40  # A lone point makes no line.
    traces = [
        shared
        | {
            "name": style.literal(label),
            "y": style.numbers(mean[kept]),
            "showlegend": not runs.only,
        }
        | {"mode": "lines+markers" if is_sparse else "lines", "marker": {"size": 5}}
        | {"line": {"color": colour, "width": 1.3}, "opacity": 1 if runs.only or is_sparse else 0.8}
    ]
    if table.shape[1] > 1:
        band = {"mode": "lines", "line": {"width": 0}, "showlegend": False, "hoverinfo": "skip"}
        for end, values in (("lowest", table.min(axis=1)), ("highest", table.max(axis=1))):
            name, y = style.literal(f"{label}, {end}"), style.numbers(values.iloc[kept])
            traces.append(shared | band | {"name": name, "y": y})
        red, green, blue = bytes.fromhex(colour[1:])
        traces[-1] |= {"fill": "tonexty", "fillcolor": f"rgba({red},{green},{blue},0.2)"}
    return traces


def extremes(values: np.ndarray, buckets: int) -> np.ndarray:
    """The places of each bucket's lowest, highest and first non-finite value, and both ends."""
    if len(values) <= 2 * buckets:
        return np.arange(len(values))
    kept = {0, len(values) - 1}
    for bucket in np.array_split(np.arange(len(values)), buckets):
        is_finite = np.isfinite(values[bucket])
        finite = bucket[is_finite]
        kept.update(bucket[~is_finite][:1])
        if len(finite):
            kept.update((finite[values[finite].argmin()], finite[values[finite].argmax()]))
    return np.array(sorted(kept))


def _off_the_scale(
    runs: Comparison, values: Callable[[Member], pd.Series], is_log: bool
) -> Mapping[str, list[int]]:
    every = pd.concat([series.astype(float) for series in map(values, runs.members) if len(series)])
    found = {style.NOT_FINITE: ~np.isfinite(every), style.ZERO: (every == 0) & is_log}
    steps = {kind: sorted(set(every.index[mask].tolist())) for kind, mask in found.items()}
    return {kind: style.spread(own, BUCKETS) for kind, own in steps.items() if own}
