"""The append-only tables: tab-separated UTF-8 with a header. An empty cell has no value."""

from __future__ import annotations

import csv
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .folder import warn_damaged

if TYPE_CHECKING:
    from pandas import DataFrame

Columns = Mapping[str, type]

STEPS: Columns = {
    "step": int,
    "micro_batches": int,
    "site": str,
    "loss": float,
    "tokens": int,
    "normalization": float,
    "learning_rate": float,
    "grad_norm": float,
    "clip_factor": float,
    "loss_scale": float,
    "skipped": int,
}
FLOW: Columns = {
    "step": int,
    "layer": int,
    "signal": str,
    "lag": int,
    "norm": float,
    "sentences": int,
}

_COMMON = ("mean", "std", "min", "max", "zero_fraction", "nonfinite")
_STATE = ("rms", *_COMMON, "saturated_low", "saturated_high", "entropy")
STATS = {
    "grad": ("norm", *_COMMON, "cosine_prev"),
    "applied_grad": ("norm", *_COMMON),
    "update": ("norm", *_COMMON, "ratio", "cosine_grad"),
    "weight": ("norm", *_COMMON),
    "state": _STATE,
    "probe": _STATE,
}


def scalar_columns(kind: str) -> Columns:
    return {"step": int, "level": str, "name": str, **dict.fromkeys(STATS[kind], float)}


def encode(rows: Iterable[Iterable[Any]]) -> bytes:
    return "".join("\t".join(map(_cell, row)) + "\n" for row in rows).encode()


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value if value.isprintable() else ascii(value)[1:-1]
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.9g}"  # Nine digits hold any float32.
    return "" if value is None else str(int(value))


def read(path: Path, columns: Columns, wanted: Sequence[str] | None = None) -> DataFrame:
    """The intact rows. A last line without its newline is a write in progress, not damage."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        content = b""
    except OSError as error:
        warn_damaged(f"cannot read {path}: {error.strerror}")
        content = b""
    content = content[: content.rfind(b"\n") + 1]
    header = encode([columns])
    tabs = content.count(b"\n") * (len(columns) - 1)
    if content.startswith(header) and content.count(b"\t") == tabs and b"\0" not in content:
        try:
            return _parse(content, columns, wanted)
        except (ValueError, OverflowError):
            pass

    kept, damaged = [header], []
    for number, line in enumerate(io.BytesIO(content), 1):
        if _is_intact(line, columns):
            kept.append(line)
        elif line != header:
            damaged.append(number)
    if damaged:
        warn_damaged(f"{path} is damaged at line {damaged[0]}: passing over {len(damaged)} line(s)")
    return _parse(b"".join(kept), columns, wanted)


def empty(columns: Columns, wanted: Sequence[str] | None = None) -> DataFrame:
    return _parse(encode([columns]), columns, wanted)


def _is_intact(line: bytes, columns: Columns) -> bool:
    try:
        for cell, kind in zip(
            line.decode().rstrip("\n").split("\t"), columns.values(), strict=True
        ):
            if cell or kind is not float:
                kind(cell)
    except ValueError:
        return False
    return line.endswith(b"\n") and b"\0" not in line


def last_step(path: Path) -> int | None:
    """The step of the last intact row of a steps table, from the file's end alone."""
    try:
        with open(path, "rb") as file:
            file.seek(max(0, file.seek(0, io.SEEK_END) - 4096))
            lines = file.readlines()[1:]
    except OSError:
        return None
    intact = (line for line in reversed(lines) if _is_intact(line, STEPS))
    return next((int(line.split(b"\t")[0]) for line in intact), None)


def _parse(content: bytes, columns: Columns, wanted: Sequence[str] | None) -> DataFrame:
    import pandas  # Training writes tables but never reads one, so it need not load pandas.

    return pandas.read_csv(
        io.BytesIO(content),
        sep="\t",
        lineterminator="\n",
        quoting=csv.QUOTE_NONE,
        usecols=list(wanted or columns),
        dtype=dict(columns),
        keep_default_na=False,
        na_values={name: [""] for name, kind in columns.items() if kind is float},
    )
