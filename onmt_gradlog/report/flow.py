"""Gradient flow by lag."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from . import style
from .comparison import Comparison, Member
from .style import Figure

_DASHES = ("solid", "dash", "dashdot", "longdash")


def by_lag(runs: Comparison, tables: Mapping[Member, pd.DataFrame], side: str) -> Figure | None:
    """`tables` holds one step of each run. Several runs are compared by `dh` alone."""
    data: list[dict[str, Any]] = []
    every = []
    for family, (label, members) in enumerate(runs.families.items()):
        own = [tables[member] for member in members if len(tables[member])]
        if not own:
            continue
        rows = pd.concat(own)
        reverse = (
            rows["direction"].map({"reverse": "_reverse"}).fillna("") if "direction" in rows else ""
        )
        rows["place"] = f"{side}.l" + rows["layer"].astype(str) + reverse
        rows = rows if runs.only else rows[rows["signal"] == "dh"]
        places = list(rows["place"].unique())
        for (place, signal), lags in rows.groupby(["place", "signal"]):
            lags = lags.groupby("lag").agg({"norm": "mean", "sentences": "sum"})
            name, index = f"{place}.{signal}", places.index(place)
            line = {"color": style.colour(index), "dash": "dot" if signal == "dc" else "solid"}
            if not runs.only:
                name, line = (
                    f"{label}: {name}",
                    {"color": style.colour(family), "dash": _DASHES[index % 4]},
                )
            data += _traces(name, lags, line)
            every.append(lags)
    if not every:
        return None

    lags = pd.concat(every)
    counts, yaxis = lags["sentences"].groupby("lag").max(), style.value_axis(lags["norm"])
    special = {style.NOT_FINITE: ~np.isfinite(lags["norm"]), style.ZERO: lags["norm"] == 0}
    data += [
        style.special_marks(k, sorted(set(lags.index[m]))) for k, m in special.items() if m.any()
    ]
    bars = {"type": "bar", "name": "sentences", "yaxis": "y2", "marker": {"color": "#cbd5e1"}}
    data.append(bars | {"x": counts.index.tolist(), "y": counts.tolist(), "showlegend": False})
    return style.figure(
        data,
        height=400 + 6 * len(data),
        showlegend=True,
        xaxis=style.whole_axis(_LAG[side], counts.index) | {"anchor": "y2"},
        yaxis=style.titled("mean norm") | yaxis | {"domain": [0.25, 1]},
        yaxis2=style.titled("sentences")
        | {"domain": [0, 0.18], "tickvals": [0, int(counts.max())]},
        **style.MARK_AXIS,
    )


_LAG = {"decoder": "tokens before the last word", "encoder": "tokens before the last one read"}


def _traces(name: str, lags: pd.DataFrame, line: dict[str, Any]) -> list[dict[str, Any]]:
    """The lags that at least half of the sentences reach in full colour, over all of them faint."""
    thick = lags[
        2 * lags["sentences"] >= max(lags["sentences"].max(), min(4, 2 * lags["sentences"].max()))
    ]

    def trace(own: pd.DataFrame) -> dict[str, Any]:
        return {
            "type": "scatter",
            "mode": "lines+markers",
            "name": style.literal(name),
            "legendgroup": name,
            "x": own.index.tolist(),
            "y": style.numbers(own["norm"]),
            "customdata": own["sentences"].tolist(),
            "line": line | {"width": 1.5},
            "marker": {"size": 5},
        }

    hover = "lag %{x}: %{y:.3g}, from %{customdata} sentences"
    return [
        trace(thick) | {"hoverinfo": "skip", "meta": "repeat"},
        trace(lags) | {"opacity": 0.25, "showlegend": False, "hovertemplate": hover},
    ]
