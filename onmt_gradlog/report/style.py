"""What all figures share. A figure is plotly's own dict of `data` and `layout`."""

import html
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..util.messages import printable, shortened

Figure = dict[str, Any]

# Okabe and Ito's colours, which stay apart for colour-blind readers.
SERIES = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000", "#999999")
FINDING = "#c2410c"
# The three things that no scale can show.
ZERO, NOT_FINITE, NOT_RECORDED = "zero", "not finite", "not recorded"
SPECIAL = {ZERO: "#7dd3fc", NOT_FINITE: "#e11d48", NOT_RECORDED: "#d4d4d8"}
CHARACTER = 6.5  # Pixels, in a label.


def figure(data: list[Any], height: Any = 300, min_width: Any = 280, **layout: Any) -> Figure:
    """Where there is less room than `min_width`, the page lets a figure scroll sideways."""
    base = {
        "height": round(height),
        "margin": {"l": 55, "r": 15, "t": 35, "b": 45},
        "font": {"size": 12},
        "template": {},
        "showlegend": False,
        "legend": {"orientation": "h", "x": 0, "y": 0, "yref": "container", "yanchor": "bottom"},
        "meta": {"minWidth": round(min_width)},
    }
    return {"data": data, "layout": base | layout}


def colour(index: int) -> str:
    return SERIES[index % len(SERIES)]


def literal(text: str) -> str:
    """Plotly reads labels as markup, and tokens such as <s> or &quot; must stay as they are."""
    return html.escape(printable(text), quote=False)


def titled(text: str) -> dict[str, Any]:
    return {"title": {"text": literal(text)}}


def heading(text: str) -> dict[str, Any]:
    place = {
        "x": 0,
        "xref": "paper",
        "y": 1,
        "yref": "container",
        "yanchor": "top",
        "pad": {"t": 8},
    }
    return {"title": {"text": literal(text), "font": {"size": 14}, **place}}


def numbers(values: Any, digits: int = 7) -> list[Any]:
    """For JSON, which has no NaN."""
    array = np.asarray(values, float)
    if array.ndim > 1:
        return [numbers(row, digits) for row in array]
    return [float(f"{v:.{digits}g}") if math.isfinite(v) else None for v in array.tolist()]


def labelled_axis(labels: Sequence[str], limit: int = 70) -> dict[str, Any]:
    """Ticks by position, since a sentence may repeat a token."""
    return {
        "tickvals": list(range(len(labels))),
        "ticktext": [literal(shortened(label, limit)) for label in labels],
        "ticks": "",
        "tickfont": {"size": 11},
        "automargin": True,
        "showgrid": False,
        "zeroline": False,
    }


def label_width(labels: Iterable[str], limit: int = 70) -> float:
    return CHARACTER * min(limit, max(map(len, labels), default=0))


def whole_axis(title: str, values: Any) -> dict[str, Any]:
    """Over a short range, plotly would put ticks between the whole numbers."""
    span = np.ptp(np.asarray(values)) if len(values) else 0
    ticks = {"dtick": max(1, math.ceil(span / 5))} if span < 12 else {}
    return titled(title) | ticks | {"tickformat": ",d", "zeroline": False, "automargin": True}


def value_axis(values: Any) -> dict[str, Any]:
    """Logarithmic, unless the values are signed or close together."""
    finite = np.asarray(values, float)
    finite = finite[np.isfinite(finite)]
    positive, axis = finite[finite > 0], {"automargin": True, "exponentformat": "e"}
    if not len(finite):
        return {"visible": False}
    if len(positive) and finite.min() == finite.max():
        return axis | {"range": [0, 1.1 * positive[0].item()]}
    if len(positive) and finite.min() >= 0:
        decades = math.log10(positive.max()) - math.log10(positive.min())
        if decades > 1.5:  # Plotly's minor ticks would read "2" and "5" at any magnitude.
            return axis | {"type": "log", "dtick": math.ceil(decades / 6)}
    return axis


def spread(items: Sequence[int], count: int) -> list[int]:
    """At most `count` evenly spaced items, always with the last."""
    places = np.linspace(len(items) - 1, 0, min(count, len(items))).round().astype(int)
    return [items[place] for place in places[::-1]]


def special_marks(kind: str, x: Sequence[int], axis: str = "x") -> dict[str, Any]:
    """Points that have no place on the scale: along the top or the bottom of `MARK_AXIS`."""
    return {
        "type": "scatter",
        "mode": "markers",
        "name": kind,
        "x": list(x),
        "y": [0.02 if kind == ZERO else 0.98] * len(x),
        "xaxis": axis,
        "yaxis": "y99",
        "cliponaxis": False,
        "showlegend": True,
        "meta": "mark",
        "marker": {"color": SPECIAL[kind], "size": 8, "symbol": "circle" if kind == ZERO else "x"},
        "hovertemplate": f"%{{x}}: {kind}<extra></extra>",
    }


MARK_AXIS = {"yaxis99": {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True}}
