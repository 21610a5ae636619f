"""Gradient flow by lag."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from ..util.messages import counted
from . import style
from .comparison import Comparison, Member
from .style import Attributes, Figure
from .wording import PLOTLY_NUMBER

_LAG = {"decoder": "tokens before the last word", "encoder": "tokens before the last one read"}


def by_lag(runs: Comparison, tables: Mapping[Member, pd.DataFrame], side: str) -> Figure | None:
    """`tables` holds one step of each run. Several runs are compared by `dh` alone."""
    data: list[Attributes] = []
    every_curve = []
    for family, (label, members) in enumerate(runs.families.items()):
        rows = pd.concat([tables[member] for member in members])
        rows["place"] = f"{side}.l" + rows["layer"].astype(str)
        if "direction" in rows:
            rows.loc[rows["direction"] == "reverse", "place"] += "_reverse"
        if not runs.only:
            rows = rows[rows["signal"] == "dh"]
        places = list(rows["place"].unique())
        for (place, signal), of_signal in rows.groupby(["place", "signal"]):
            # The runs of a family read the same sentences, so those must not be added up.
            lags = of_signal.groupby("lag").agg({"norm": "mean", "sentences": "max"})
            index = places.index(place)
            if runs.only:
                line = {"color": style.colour(index), "dash": "dot" if signal == "dc" else "solid"}
                data += _traces(f"{place}.{signal}", lags, line)
            else:
                line = {"color": style.colour(family), "dash": style.DASHES[index % 4]}
                data += _traces(f"{label}: {place}.{signal}", lags, line)
            every_curve.append(lags)
    if not every_curve:
        return None

    lags = pd.concat(every_curve)
    special = {style.NOT_FINITE: ~np.isfinite(lags["norm"]), style.ZERO: lags["norm"] == 0}
    for kind, is_special in special.items():
        if is_special.any():
            data.append(style.special_marks(kind, sorted(set(lags.index[is_special].tolist()))))
    counts = lags["sentences"].groupby("lag").max()
    bars = {"type": "bar", "name": "sentences", "yaxis": "y2", "marker": {"color": "#cbd5e1"}}
    data.append(bars | {"x": counts.index.tolist(), "y": counts.tolist(), "showlegend": False})
    steps = {int(step) for table in tables.values() for step in table["step"].unique()}
    when = f"step {min(steps):,}" if len(steps) == 1 else "each run's last sample"
    ticks = [0, int(counts.max())]
    layout = {
        "showlegend": True,
        "xaxis": style.whole_axis(_LAG[side], counts.index) | {"anchor": "y2"},
        "yaxis": style.value_axis(lags["norm"], "mean norm") | {"domain": [0.25, 1]},
        "yaxis2": style.titled("sentences") | {"domain": [0, 0.18], "tickvals": ticks},
        **style.mark_axis(),
        **style.heading(f"Flow in the {side}, at {when}"),
    }
    return style.figure(data, layout, height=400 + 6 * len(data))


def _traces(name: str, lags: pd.DataFrame, line: Mapping[str, str]) -> list[Attributes]:
    """The whole curve is faint. Over it, in full colour, is the part that many sentences reach."""
    most = lags["sentences"].max()
    enough = max(most / 2, min(2, most))

    def trace(part: pd.DataFrame) -> Attributes:
        return {
            "type": "scatter",
            "mode": "lines+markers",
            "name": style.literal(name),
            "legendgroup": name,
            "x": part.index.tolist(),
            "y": style.numbers(part["norm"]),
            "text": [counted(count, "sentence") for count in part["sentences"].tolist()],
            "line": {**line, "width": 1.5},
            "marker": {"size": 5},
        }

    hover = f"lag %{{x}}: %{{y:{PLOTLY_NUMBER}}}, from %{{text}}"
    return [
        trace(lags[lags["sentences"] >= enough]) | {"hoverinfo": "skip", "meta": "repeat"},
        trace(lags) | {"opacity": 0.25, "showlegend": False, "hovertemplate": hover},
    ]
