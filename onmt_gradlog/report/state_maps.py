"""One state of one sentence. The page puts the same parts together, from its compact data."""

from typing import Any

from ..datatypes.states import ATTRIBUTION, Axis, Sentence, StateKey
from . import style
from .style import Figure

_TOKEN_LABEL = 24
_SCALES: dict[str, dict[str, Any]] = {
    "signed": {"colorscale": [[0, "#3b1a78"], [0.5, "#ffffff"], [1, "#a85400"]], "zmid": 0},
    "gate": {"colorscale": "Viridis", "zmin": 0, "zmax": 1},
    # Up to the largest weight: over 40 tokens, none may be near 1.
    "weights": {"colorscale": [[0, "#ffffff"], [1, "#08306b"]], "zmin": 0},
}


def scale_of(key: StateKey, state: Any) -> str:
    if key.saturates:
        return "gate"
    is_signed = key.columns in ("units", "one") or (key == ATTRIBUTION and bool((state < 0).any()))
    return "signed" if is_signed else "weights"


def blanks() -> dict[str, Figure]:
    """For each scale, a figure that lacks its values, its axes, its heading and its size."""
    heat = {
        "type": "heatmap",
        "colorbar": {"thickness": 12, "exponentformat": "e"},
        "hovertemplate": "%{y}, %{x}: %{z:.4g}<extra></extra>",
    }
    # A value that is not finite leaves a gap, which shows the background.
    background = {"plot_bgcolor": style.SPECIAL[style.NOT_FINITE]}
    return {name: style.figure([heat | scale], **background) for name, scale in _SCALES.items()}


def axis(sentence: Sentence, along: Axis, size: int, units: int, is_rows: bool) -> dict[str, Any]:
    """Its `layout`, and the `pixels` that it needs along itself and `across`, for its labels."""
    span = {"range": [size - 0.5, -0.5] if is_rows else [-0.5, size - 0.5]}
    if along == "units":
        title = "unit" + f" (the first {size} of {units})" * (size < units)
        return {"layout": style.whole_axis(title, range(size)) | span, "pixels": 260, "across": 45}
    labels = sentence.tokens(along) if along != "one" else [""]
    if len(labels) != size:  # A watched decoder need not run along the tokens.
        labels = list(map(str, range(size)))
    elif along != "one":
        unknown = {"src": sentence.src_unknown, "tgt": sentence.tgt_unknown}.get(along, [])
        labels = [
            token + " (unk)" * (place in unknown and token != "<unk>")
            for place, token in enumerate(labels)
        ]
    layout = (
        style.labelled_axis(labels, _TOKEN_LABEL) | span | ({} if is_rows else {"tickangle": -90})
    )
    pixels = max(130, size * (20 if size < 25 else 14))
    return {
        "layout": layout,
        "pixels": pixels,
        "across": round(style.label_width(labels, _TOKEN_LABEL)),
    }


def state_map(sentence: Sentence, name: str) -> Figure:
    key, state = sentence.state_keys[name], sentence.states[name]
    figure = blanks()[scale_of(key, state)]
    rows = axis(sentence, key.rows, len(state), len(state), is_rows=True)
    columns = axis(sentence, key.columns, state.shape[1], state.shape[1], is_rows=False)
    figure["data"][0]["z"] = state.tolist()
    figure["layout"] |= style.heading(name) | {"xaxis": columns["layout"], "yaxis": rows["layout"]}
    figure["layout"]["height"] = rows["pixels"] + columns["across"] + 60
    if key.columns != "units":
        figure["layout"]["width"] = columns["pixels"] + rows["across"] + 110
    return figure
