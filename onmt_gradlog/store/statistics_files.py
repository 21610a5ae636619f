"""The statistics of one kind. A table has one row for each sample, which packs all its numbers.

Formatting some thousand numbers as text would cost more than measuring them. So a row holds their
bytes, and the number of a *layout* that says which statistic of which thing each one is. The first
row that uses a layout spells it out.
"""

import base64
import json
from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from ..datatypes.measurements import Measurement
from .folder import rows_in, warn_damaged

FOLDER = "statistics"
COLUMNS = ("step", "layout", "packed", "definition")
# In a mixture of experts, each step may have other parameters with a gradient.
_MOST_KNOWN_LAYOUTS = 64
STORED, ABSENT, ZERO = _MARKS = "x", "-", "0"


def name_of(kind: str) -> str:
    return f"{FOLDER}/{kind}.tsv"


class Layout(NamedTuple):
    """What the numbers of a sample mean. They come statistic by statistic."""

    type: str  # As NumPy names it.
    rows: list[list[str]]  # The level and name of each thing measured.
    cells: dict[str, str]  # For each statistic, one of `_MARKS` for each row.

    def marks(self) -> ndarray:
        """Statistics down, and rows across."""
        return np.array([list(marks) for marks in self.cells.values()])


class Sample(NamedTuple):
    """One row of the table."""

    step: int
    layout: Layout
    values: ndarray


class Encoder:
    """Makes the rows of one launch, and knows the layouts that it has spelt out lately."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[object, ...], int] = {}
        self._count = 0

    def encode(self, step: int, measurement: Measurement) -> bytes:
        stats = [stat for stat in measurement.kind.columns if stat in measurement.stats]
        cells = np.array([measurement.stats[stat] for stat in stats], float)
        marks = np.isnan(cells).view(np.uint8)  # Places in `_MARKS`.
        if "nonfinite" in stats:  # These counts are nearly always 0.
            row = stats.index("nonfinite")
            marks[row, cells[row] == 0] = _MARKS.index(ZERO)
        values = _narrowed(cells[marks == 0])
        key = measurement.kind.name, values.dtype, measurement.rows, marks.tobytes(), *stats
        number, definition = self._numbers.get(key), ""
        if number is None:
            if len(self._numbers) == _MOST_KNOWN_LAYOUTS:
                self._numbers.clear()
            self._count += 1
            number = self._numbers[key] = self._count
            by_stat = dict(zip(stats, map("".join, np.take(_MARKS, marks).tolist()), strict=True))
            layout = Layout(values.dtype.str, list(map(list, measurement.rows)), by_stat)
            definition = json.dumps(layout._asdict(), separators=(",", ":"))
        packed = base64.b64encode(values.tobytes())
        return b"%d\t%d\t%s\t%s\n" % (step, number, packed, definition.encode())


def _narrowed(values: ndarray) -> ndarray:
    """As float32, unless that would lose a tiny value, a huge one, or a digit of a count."""
    exponents = np.frexp(values)[1]
    fits = exponents.min(initial=0) > -125 and exponents.max(initial=0) <= 24
    return values.astype("<f4" if fits else "<f8")


def read(path: Path) -> Generator[Sample, None, None]:
    """Row by row, so that a long run need not fit in memory."""
    layouts: dict[bytes, tuple[Layout, int]] = {}
    damaged = []
    for line, row in rows_in(path):
        try:
            step, number, packed, definition = row.rstrip(b"\n").split(b"\t")
            if definition:
                layouts[number] = _checked_layout(definition)
            layout, count = layouts[number]
            values = np.frombuffer(base64.b64decode(packed), layout.type).reshape(count)
            yield Sample(int(step), layout, values)
        except (ValueError, LookupError, TypeError, AttributeError):
            damaged.append(line)
    if damaged:
        warn_damaged(f"{path} is damaged at line {damaged[0]}: passing over {len(damaged)} line(s)")


def _checked_layout(definition: bytes) -> tuple[Layout, int]:
    """With the count of its numbers. A later release may add keys."""
    entry = json.loads(definition)
    rows = [[str(level), str(name)] for level, name in entry["rows"]]
    layout = Layout(entry["type"], rows, entry["cells"])
    if layout.type not in ("<f4", "<f8") or layout.marks().shape != (len(layout.cells), len(rows)):
        raise ValueError("its parts do not fit each other")
    return layout, int((layout.marks() == STORED).sum())
