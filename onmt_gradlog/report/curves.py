"""The report's curves and heat maps, thinned so that their size is bounded and spikes survive."""

from typing import Any

import numpy as np
import pandas as pd

from ..store.reader import Run, flow_table

CURVE_BUCKETS = 1000
MAP_COLUMNS = 400
MAP_CELLS = 80_000
FLOW_STEPS = 12


def step_curves(steps: pd.DataFrame) -> dict[str, Any]:
    curves = {}
    for column in ("loss", "grad_norm", "clip_factor"):
        values = steps[column].to_numpy()
        if np.isfinite(values).any():
            kept = _extremes(values)
            curves[column] = {
                "x": steps["step"].to_numpy()[kept].tolist(),
                "y": numbers(values[kept]),
            }
    return curves


def heat_map(run: Run, kind: str, stat: str) -> dict[str, Any] | None:
    """Parameters against steps. Where steps are merged, a cell holds the largest value."""
    scalars = run.scalars(kind, stat=stat, level="parameter")
    if scalars.empty:
        return None
    rows, names = pd.factorize(scalars["name"])
    steps, position = np.unique(scalars["step"].to_numpy(), return_inverse=True)
    width = min(len(steps), MAP_COLUMNS, max(1, MAP_CELLS // len(names)))
    column_of = np.arange(len(steps)) * width // len(steps)
    cells = np.full((len(names), width), np.nan)
    np.fmax.at(cells, (rows, column_of[position]), scalars["value"].to_numpy())
    return {
        "names": list(names),
        "steps": steps[np.searchsorted(column_of, np.arange(width))].tolist(),
        "values": [numbers(row) for row in cells],
        "merged": width < len(steps),
    }


def flow_curves(run: Run) -> list[dict[str, Any]]:
    table = flow_table(run)
    table = table[table["step"].isin(spread(table["step"].unique().tolist(), FLOW_STEPS))]
    return [
        {
            "step": int(rows["step"].iloc[0]),
            "name": f"decoder.l{rows['layer'].iloc[0]}.{rows['signal'].iloc[0]}",
            "x": rows["lag"].tolist(),
            "y": numbers(rows["norm"].to_numpy()),
        }
        for _, rows in table.groupby(["step", "layer", "signal"])
    ]


def spread(items: list[int], count: int) -> list[int]:
    """At most `count` evenly spaced items, always with the last."""
    places = np.linspace(len(items) - 1, 0, min(count, len(items))).round().astype(int)
    return [items[place] for place in places[::-1]]


def numbers(values: np.ndarray) -> list[float | None]:
    """For JSON, which has no NaN."""
    return [float(f"{value:.7g}") if np.isfinite(value) else None for value in values.tolist()]


def _extremes(values: np.ndarray) -> np.ndarray:
    """The places of each bucket's lowest, highest and first non-finite value, and both ends."""
    if len(values) <= 2 * CURVE_BUCKETS:
        return np.arange(len(values))
    kept = {0, len(values) - 1}
    for bucket in np.array_split(np.arange(len(values)), CURVE_BUCKETS):
        is_finite = np.isfinite(values[bucket])
        finite = bucket[is_finite]
        kept.update(bucket[~is_finite][:1])
        if len(finite):
            kept.update((finite[values[finite].argmin()], finite[values[finite].argmax()]))
    return np.array(sorted(kept))
