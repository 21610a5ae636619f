"""Heat maps of one run: layers against steps, and gates against units."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from ..datatypes.states import SATURATED_HIGH, SATURATED_LOW, Sentence
from . import style
from .comparison import Member
from .style import Figure

MAX_COLUMNS = 400
MAX_CELLS = 40_000
SATURATION_ENDS = ("either", "shut", "open")
_SATURATION_SENTENCES = 64


def over_steps(member: Member, kind: str, stat: str, level: str) -> Figure | None:
    """Where steps are merged, a cell holds the largest value. The last step stands alone."""
    values, nonfinite = (member.scalars(kind, own, level) for own in (stat, "nonfinite"))
    names = list(dict.fromkeys([*nonfinite.columns, *values.columns]))
    if values.empty and not nonfinite.to_numpy().any():
        return None
    steps = values.index.union(nonfinite.index).to_numpy()
    width = min(len(steps), MAX_COLUMNS, max(2, MAX_CELLS // len(names)))
    starts = np.append(np.arange(width - 1) * (len(steps) - 1) // max(1, width - 1), len(steps) - 1)
    cells, bad = (
        np.fmax.reduceat(table.reindex(index=steps, columns=names).to_numpy(float), starts).T
        for table in (values, nonfinite)
    )
    firsts, lasts = steps[starts].tolist(), steps[np.append(starts[1:], len(steps)) - 1].tolist()
    when = [
        f"step {first:,}" if first == last else f"the largest of steps {first:,} to {last:,}"
        for first, last in zip(firsts, lasts, strict=True)
    ]

    kinds = np.select([(bad > 0) | np.isinf(cells), cells == 0, np.isnan(cells)], [1, 0, 2], np.nan)
    logs = np.log10(np.where(np.isnan(kinds), cells, np.nan))
    scaled = {
        "type": "heatmap",
        "z": style.numbers(logs, 8),
        "customdata": style.numbers(cells),
        "text": [when] * len(names),
        "colorscale": "Viridis",
        "hoverongaps": False,
        "hovertemplate": "%{y}<br>%{text}: %{customdata:.4g}<extra></extra>",
        **_log_colour_bar(logs[np.isfinite(logs)], "norm" if stat == "norm" else stat),
    }
    ticks = style.spread(range(width), 6)
    xaxis = style.titled("step") | {
        "tickvals": ticks,
        "ticktext": [f"{firsts[i]:,}" for i in ticks],
    }
    return _rows([scaled, *_special_cells(kinds, when)], names, xaxis)


def saturation(sentences: Iterable[Sentence], end: str) -> Figure | None:
    rows = defaultdict(list)
    for sentence in islice(sentences, _SATURATION_SENTENCES):
        for name, state in sentence.states.items():
            if sentence.state_keys[name].saturates and len(state):
                rows[name].append(state.numpy())
    if not rows:
        return None
    units = max(parts[0].shape[1] for parts in rows.values())
    shares, kinds = np.full((2, len(rows), units), np.nan)
    for row, gate in enumerate(map(np.concatenate, rows.values())):
        counted = (gate < SATURATED_LOW) * (end != "open") + (gate > SATURATED_HIGH) * (
            end != "shut"
        )
        is_finite = np.isfinite(gate).all(axis=0)
        shares[row, : gate.shape[1]] = np.where(is_finite, counted.mean(axis=0), np.nan)
        kinds[row, : gate.shape[1]] = np.where(is_finite, np.nan, 1)
    heat = {
        "type": "heatmap",
        "z": style.numbers(shares, 4),
        "zmin": 0,
        "zmax": 1,
        "colorscale": [[0, "#fef9ee"], [1, "#92400e"]],
        "hoverongaps": False,
        "colorbar": {"thickness": 12, "tickformat": ".0%", **style.titled("of tokens")},
        "hovertemplate": "%{y}, unit %{x}: %{z:.0%}<extra></extra>",
    }
    special = _special_cells(kinds, [f"unit {unit}" for unit in range(units)])
    return _rows([heat, *special], list(rows), style.whole_axis("unit", range(units)))


def _rows(data: list[Any], names: Sequence[str], xaxis: dict[str, Any]) -> Figure:
    has_legend = len(data) > 1
    return style.figure(
        data,
        height=95 + 25 * has_legend + (20 if len(names) < 20 else 15) * max(len(names), 5),
        min_width=style.label_width(names) + 420,
        xaxis=xaxis | {"showgrid": False, "zeroline": False, "automargin": True},
        yaxis=style.labelled_axis(names) | {"range": [len(names) - 0.5, -0.5]},
        showlegend=has_legend,
    )


def _special_cells(kinds: np.ndarray, columns: Sequence[str]) -> list[dict[str, Any]]:
    """`kinds` holds places in `style.SPECIAL`. Each that occurs gets a layer and a legend entry."""
    return [
        {
            "type": "heatmap",
            "name": name,
            "meta": "mark",
            "z": style.numbers(np.where(kinds == place, 1, np.nan)),
            "text": np.where(kinds == place, np.array(columns), "").tolist(),
            "colorscale": [[0, colour], [1, colour]],
            "showscale": False,
            "showlegend": True,
            "hoverongaps": False,
            "hovertemplate": f"%{{y}}<br>%{{text}}: {name}<extra></extra>",
        }
        for place, (name, colour) in enumerate(style.SPECIAL.items())
        if (kinds == place).any()
    ]


def _log_colour_bar(logs: np.ndarray, title: str) -> dict[str, Any]:
    if not len(logs):
        return {"showscale": False}
    low, high = float(logs.min()), float(logs.max())
    low, high = (low - 0.1, high + 0.1) if high - low < 0.05 else (low, high)
    powers = range(math.ceil(low), math.floor(high) + 1)
    ticks = (
        list(powers[:: math.ceil(len(powers) / 6)])
        if len(powers) > 1
        else [low, (low + high) / 2, high]
    )
    bar = {"thickness": 12, "tickvals": ticks, "ticktext": [f"{10.0**tick:.3g}" for tick in ticks]}
    return {"zmin": low, "zmax": high, "colorbar": bar | style.titled(title)}
