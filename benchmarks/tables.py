"""Prints the results, and with `--publish` writes them into the manual's tables."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

_DOCS = Path(__file__).parents[1] / "docs"
publishes = False


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n{title}\n\n{_markdown(header, rows)}", flush=True)


def publish_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The manual has one table whose header starts as this one's does."""
    rows = list(rows)
    print_table(title, header, rows)
    if publishes:
        (page,) = [p for p in _DOCS.glob("*.md") if f"\n\n| {header[0]} |" in p.read_text("utf-8")]
        page.write_text(with_cells(page.read_text("utf-8"), header, rows), "utf-8")


def with_cells(page: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Only these cells change, since another run may have measured the table's others.

    A cell goes by the first cell of its row, and by the header of its column.
    """
    start = page.index(f"\n\n| {header[0]} |") + 2
    old = page[start:].partition("\n\n")[0].rstrip("\n")
    old_header, _, *old_rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in old.split("\n")
    )
    cells = {row[0]: dict(zip(old_header, row, strict=True)) for row in old_rows}
    for row in rows:
        cells.setdefault(row[0], {}).update(zip(header, row, strict=True))
    columns = list(dict.fromkeys([*old_header, *header]))
    new = _markdown(columns, ([row.get(name, "") for name in columns] for row in cells.values()))
    return page[:start] + new + page[start + len(old) :]


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def print_profile(name: str, microseconds: Counter[str], steps: int) -> None:
    shares = (f"{place} {time / steps / 1000:.2f}" for place, time in microseconds.most_common(12))
    print(f"\nWhere the time of {name} goes, in ms a step: {', '.join(shares)}", flush=True)
