"""A launch's statistics as DataFrames, with a column for each statistic, in any format."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, groupby

import numpy as np
import pandas as pd

from ..datatypes.measurements import DOCUMENTED_KINDS, PARAMETER_KINDS
from . import folder, layer_norms, statistics_files, tables
from .launches import Launch
from .statistics_files import STORED, ZERO, Sample

ROW = ["step", "level", "name"]
_VALUES_OF_A_PART = 50_000


def kinds_in(shown: Sequence[Launch]) -> list[str]:
    """The documented kinds, and any others that these launches have."""
    kinds = list(DOCUMENTED_KINDS)
    for launch in shown:
        packed = folder.names_in(launch.path / statistics_files.FOLDER)
        kinds += [name.removesuffix(".tsv") for name in packed if name.endswith(".tsv")]
        texts = (launch.path / name for name in folder.names_in(launch.path))
        kinds += [p.stem for p in texts if p.stem not in tables.SCHEMA and tables.is_kind(p)]
    return list(dict.fromkeys(kinds))


def statistics_in(shown: Sequence[Launch], kind: str) -> list[str]:
    names = list(tables.known_columns(kind))
    for launch in shown:
        names += tables.columns_of(launch.path / f"{kind}.tsv")
        with closing(statistics_files.read(launch.path / statistics_files.name_of(kind))) as rows:
            if first := next(rows, None):
                names += first.layout.cells
    return [name for name in dict.fromkeys(names) if name not in ROW]


def read(
    shown: Sequence[Launch], kind: str, stats: Sequence[str], levels: Collection[str]
) -> pd.DataFrame:
    found = (read_in_parts(launch, kind, stats, levels, is_whole=True) for launch in shown)
    frames = [frame for frame in chain(*found) if len(frame)]
    return pd.concat(frames or [tables.empty(kind, [*ROW, *stats])], ignore_index=True)


def read_in_parts(
    launch: Launch, kind: str, stats: Sequence[str], levels: Collection[str], is_whole: bool = False
) -> Iterator[pd.DataFrame]:
    """Each part is small, unless `is_whole` says that the caller will keep them all."""
    parts: Iterable[pd.DataFrame]
    text = launch.path / f"{kind}.tsv"
    if not text.exists():
        samples = statistics_files.read(launch.path / statistics_files.name_of(kind))
        alike = _alike(samples, np.inf if is_whole else _VALUES_OF_A_PART)
        parts = (_unpacked(part, stats, levels) for part in alike)
    elif "layer" in levels and kind in PARAMETER_KINDS and "framework" not in launch.about():
        parts = [_of_format_1(launch, kind)]
    else:
        parts = [tables.read(text, [*ROW, *stats])] if is_whole else tables.read_in_parts(text)
    for part in parts:
        is_wanted = (part["step"] <= launch.last_step) & part["level"].isin(levels)
        yield part[is_wanted].reindex(columns=[*ROW, *stats])


def _alike(samples: Iterable[Sample], most_values: float) -> Iterator[list[Sample]]:
    """Runs of samples that share their layout."""
    for _, of_layout in groupby(samples, key=lambda sample: id(sample.layout)):
        part: list[Sample] = []
        for sample in of_layout:
            if len(part) * len(sample.values) > most_values:
                yield part
                part = []
            part.append(sample)
        yield part


def _unpacked(samples: list[Sample], stats: Sequence[str], levels: Collection[str]) -> pd.DataFrame:
    layout = samples[0].layout
    rows = [place for place, (level, _) in enumerate(layout.rows) if level in levels]
    labels = pd.DataFrame([layout.rows[row] for row in rows], columns=ROW[1:], dtype=str)
    table = labels.iloc[np.tile(np.arange(len(rows)), len(samples))].reset_index(drop=True)
    table["step"] = np.repeat([sample.step for sample in samples], len(rows))

    marks, values = layout.marks(), np.array([sample.values for sample in samples])
    places = (marks == STORED).cumsum().reshape(marks.shape) - 1  # Among a sample's values.
    for stat, of_rows, their_places in zip(
        layout.cells, marks[:, rows], places[:, rows], strict=True
    ):
        if stat in stats:
            cells = np.tile(np.where(of_rows == ZERO, 0, np.nan), (len(samples), 1))
            cells[:, of_rows == STORED] = values[:, their_places[of_rows == STORED]]
            table[stat] = cells.ravel()
    return table


def _of_format_1(launch: Launch, kind: str) -> pd.DataFrame:
    table = tables.read(launch.path / f"{kind}.tsv")
    if table.empty or (table["level"] == "layer").any():
        return table
    weights = tables.read(launch.path / "weight.tsv") if kind == "update" else None
    return pd.concat([table, layer_norms.derive(table, launch.about(), weights)])
