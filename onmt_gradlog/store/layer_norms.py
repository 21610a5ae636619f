"""The `layer` level for launches of format 1, which recorded parameters and groups only."""

from collections import defaultdict
from itertools import chain
from typing import cast

import numpy as np
import pandas as pd

from ..datatypes.launch_info import LaunchInfo
from ..datatypes.layers import layer_of
from ..util.globs import matches


def derive(table: pd.DataFrame, about: LaunchInfo, weights: pd.DataFrame | None) -> pd.DataFrame:
    """Rows of layers for one kind's table. With `weights`, that of `weight`, they have ratios."""
    layers = _norms(table, about)
    if weights is not None:
        below = _norms(weights, about)["norm"]
        layers["ratio"] = layers["norm"] / below.where(below > 0)
    return layers.reset_index().assign(level="layer")


def _norms(table: pd.DataFrame, about: LaunchInfo) -> pd.DataFrame:
    """A layer with a parameter that was left out is known only if some group equals it."""
    options, layers, incomplete = about.get("options", {}), defaultdict(set), set()
    include = cast(list[str], options.get("gradlog_include") or ["*"])
    exclude = cast(list[str], options.get("gradlog_exclude", []))
    for parameter in about.get("parameters", ()):
        name, names = parameter["name"], [parameter["name"], *parameter["aliases"]]
        layer = layer_of(name, is_translation_model=about.get("command") != "watch")
        layers[layer].add(name)
        included = any(matches(n, include) for n in names)
        if not included or any(matches(n, exclude) for n in names):
            incomplete.add(layer)

    # The layer that each row of the table counts toward, by the row's level and name.
    owners = {
        ("parameter", name): layer
        for layer, names in layers.items()
        if layer not in incomplete
        for name in names
    }
    for group in table.loc[table["level"] == "group", "name"].unique():
        members = {name for name in chain(*layers.values()) if name.startswith(f"{group}.")}
        if same := [layer for layer in incomplete if layers[layer] == members]:
            owners["group", group] = same[0]
    of_rows = [owners.get(row) for row in zip(table["level"], table["name"], strict=True)]
    rows = table.assign(name=pd.Series(of_rows, table.index, object), norm=table["norm"] ** 2)
    sums = rows.groupby(["step", "name"], sort=False)[["norm", "nonfinite"]].sum(min_count=1)
    return sums.assign(norm=np.sqrt(sums["norm"]))
