"""The charts of one run or several, by name. Each is None where nothing was recorded for it."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from ..errors import UsageError
from ..store.reader import flow_table
from . import curves, flow, heat_maps, style
from .comparison import Comparison, Member
from .style import Figure


def layers(runs: Comparison, level: str = "layer") -> Figure | None:
    return _by_layer(runs, "grad", "norm", level)


def update_ratios(runs: Comparison, level: str = "layer") -> Figure | None:
    return _by_layer(runs, "update", "ratio", level)


def gradient_flow(
    runs: Comparison, step: int | None = None, side: str = "decoder"
) -> Figure | None:
    tables = {}
    for member in runs.members:
        table = flow_table(member.run, side)
        tables[member] = table[table["step"] == (table["step"].max() if step is None else step)]
    return flow.by_lag(runs, tables, side)


def saturation(runs: Comparison, step: int | None = None, end: str = "either") -> Figure | None:
    _check("end", end, heat_maps.SATURATION_ENDS)
    if runs.only:
        steps = runs.only.run.state_steps
        chosen = max(steps, default=None) if step is None else step
        return (
            heat_maps.saturation(runs.only.run.sentences(chosen), end) if chosen in steps else None
        )

    def shares(member: Member) -> pd.Series:
        low, high = (
            member.scalars("state", f"saturated_{own}", "state") for own in ("low", "high")
        )
        table = low * (end != "open") + high * (end != "shut")
        return (table.tail(1) if step is None else table[table.index == step]).mean().dropna()

    data: list[Any] = [
        {"type": "bar", "name": style.literal(label), "x": list(map(style.literal, table.index))}
        | {"y": style.numbers(table.mean(axis=1))}
        | {"marker": {"color": style.colour(list(runs.families).index(label))}}
        for label, table in curves.by_family(runs, shares).items()
    ]
    yaxis = style.titled("saturated") | {"tickformat": ".0%"}
    xaxis = {"automargin": True, "categoryorder": "category ascending", "tickangle": -45}
    return style.figure(data, 400, 600, showlegend=True, xaxis=xaxis, yaxis=yaxis) if data else None


BY_NAME: dict[str, Callable[..., Figure | None]] = {
    "layers": layers,
    "update_ratios": update_ratios,
    "flow": gradient_flow,
    "saturation": saturation,
}


def _by_layer(runs: Comparison, kind: str, stat: str, level: str) -> Figure | None:
    _check("level", level, ("layer", "parameter", "group"))
    if runs.only:
        return heat_maps.over_steps(runs.only, kind, stat, level)
    return curves.small_multiples(runs, kind, stat, level)


def _check(what: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{what} must be one of {', '.join(choices)}, not {value!r}")
