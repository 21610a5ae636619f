"""What all figures share."""

import html
import math
from collections.abc import Iterable, Sequence
from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike

from ..util.messages import printable, shortened
from .wording import PLOTLY_NUMBER

# Plotly's attributes of one thing, such as a trace, an axis or a whole layout.
Attributes = dict[str, object]


class Figure(TypedDict):
    """A figure, as plotly takes it in Python and in the page."""

    data: list[Attributes]  # Its traces.
    layout: Attributes


# Okabe and Ito's colours, which stay apart for colour-blind readers.
SERIES = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000", "#999999")
DASHES = ("solid", "dash", "dashdot", "longdash")
FINDING = "#c2410c"
# The three things that no scale can show.
ZERO, NOT_FINITE, NOT_RECORDED = "zero", "not finite", "not recorded"
SPECIAL = {ZERO: "#7dd3fc", NOT_FINITE: "#e11d48", NOT_RECORDED: "#d4d4d8"}
CHARACTER = 6.5  # Pixels, in a label.
_MARK_AXES = 10_000  # Their numbers start here, after those of any panel.
# If it is allowed more ticks, Plotly labels every digit of a decade, and the labels overlap.
_LOG_TICKS = {"type": "log", "nticks": 5}


def figure(
    data: list[Attributes], layout: Attributes, height: float = 300, min_width: float = 280
) -> Figure:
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


def line(index: int) -> Attributes:
    """After the colours have run out, the lines get dashes."""
    dash = DASHES[index // len(SERIES) % len(DASHES)]
    return {"color": colour(index), "dash": dash, "width": 1.3}


def literal(text: str) -> str:
    """Plotly reads labels as markup, and tokens such as <s> or &quot; must stay as they are."""
    return html.escape(printable(text), quote=False)


def titled(text: str) -> Attributes:
    return {"title": {"text": literal(text)}}


def heading(*lines: str) -> Attributes:
    text = "<br>".join(map(literal, lines))
    place = {"x": 0, "xref": "container", "y": 1, "yref": "container", "yanchor": "top"}
    padding = {"t": 8 if len(lines) == 1 else 20, "l": 4}
    return {"title": {"text": text, "font": {"size": 14}, "pad": padding, **place}}


def numbers(values: ArrayLike, digits: int = 7) -> list[object]:
    """For JSON, which has no NaN."""
    array = np.asarray(values, float)
    if array.ndim > 1:
        return [numbers(row, digits) for row in array]
    return [float(f"{v:.{digits}g}") if math.isfinite(v) else None for v in array.tolist()]


def labelled_axis(labels: Sequence[str], limit: int = 70) -> Attributes:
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


def whole_axis(title: str, values: ArrayLike) -> Attributes:
    """An axis of steps, lags or units, whose ticks are whole numbers."""
    axis = titled(title) | {"tickformat": ",d", "zeroline": False, "automargin": True}
    values = np.asarray(values)
    span = np.ptp(values) if len(values) else 0
    if len(values) and span == 0:
        only = int(values[0])
        return axis | {"tickvals": [only], "range": [only - 1, only + 1]}
    if span < 12:  # Over a short range, plotly would put ticks between the whole numbers.
        return axis | {"dtick": max(1, math.ceil(span / 5))}
    return axis


def value_axis(values: ArrayLike, title: str = "") -> Attributes:
    """Logarithmic, unless the values are signed or close together.

    Plotly chooses the ticks, so that they follow a zoom or a hidden curve.
    """
    finite = np.asarray(values, float)
    finite = finite[np.isfinite(finite)]
    if not len(finite):
        return {"visible": False}
    axis = {"automargin": True, "tickformat": PLOTLY_NUMBER, "hoverformat": PLOTLY_NUMBER}
    positive = finite[finite > 0]
    if finite.min() >= 0 and len(positive) and positive.max() > 30 * positive.min():
        return axis | titled(f"{title} (log scale)" if title else "log scale") | _LOG_TICKS
    if not finite.any():
        axis |= {"range": [0, 1], "tickvals": [0]}
    elif finite.min() == 0 or finite.min() == finite.max():
        axis |= {"rangemode": "tozero"}
    return axis | titled(title) if title else axis


def spread(items: Sequence[int], count: int) -> list[int]:
    """At most `count` evenly spaced items, always with the last."""
    places = np.linspace(len(items) - 1, 0, min(count, len(items))).round().astype(int)
    return [items[place] for place in places[::-1]]


def special_marks(kind: str, x: Sequence[int], panel: int = 1) -> Attributes:
    """Points that have no place on the scale, along the top or the bottom of `mark_axis`."""
    return {
        "type": "scatter",
        "mode": "markers",
        "name": kind,
        "legendgroup": kind,
        "x": list(x),
        "y": [0 if kind == ZERO else 1 for _ in x],
        "xaxis": axis_name("x", panel),
        "yaxis": axis_name("y", _MARK_AXES + panel),
        "cliponaxis": False,
        "showlegend": True,
        "meta": "mark",
        "marker": {"color": SPECIAL[kind], "size": 8, "symbol": "circle" if kind == ZERO else "x"},
        "hovertemplate": f"%{{x}}: {kind}<extra></extra>",
    }


def mark_axis(panel: int = 1) -> dict[str, Attributes]:
    """An unseen axis from 0 to 1, which lies over a panel's own."""
    axis = {"overlaying": axis_name("y", panel), "anchor": axis_name("x", panel), "range": [0, 1]}
    return {axis_name("yaxis", _MARK_AXES + panel): axis | {"visible": False, "fixedrange": True}}


def axis_name(start: str, number: int) -> str:
    """Plotly's first axis is "x", and its second "x2"."""
    return start if number == 1 else f"{start}{number}"


def special_cells(kind: str, is_special: np.ndarray) -> Attributes:
    """A layer over a heat map, which gives some cells the colour of this kind."""
    return {
        "type": "heatmap",
        "name": kind,
        "meta": "mark",
        "z": np.where(is_special, np.array(1, object), np.array(None)).tolist(),
        "colorscale": [[0, SPECIAL[kind]], [1, SPECIAL[kind]]],
        "showscale": False,
        "showlegend": True,
        "hoverongaps": False,
        "hovertemplate": f"%{{y}}, %{{x}}: {kind}<extra></extra>",
    }
