"""The files and folders that the commands write."""

import csv
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ..errors import UsageError
from ..store.folder import whole_or_absent
from ..store.output_folder import replacing_together
from ..util.messages import format_bytes, printable
from ..util.text import spreadsheet_safe


@contextmanager
def output_file(name: str | Path) -> Iterator[BinaryIO]:
    path = Path(name).resolve()
    if path.exists() and not path.is_file():
        raise UsageError(f"-output: {name} exists and is not a file")
    with writing("-output", name, path.parent), whole_or_absent(path) as file:
        yield file
    print(printable(f"Wrote {name} ({format_bytes(path.stat().st_size)})"))


@contextmanager
def output_folder(name: str) -> Iterator[Path]:
    with writing("-output", name, Path(name)), replacing_together("-output", Path(name)) as staging:
        yield staging
    print(printable(f"Wrote {name}"))


@contextmanager
def writing(flag: str, name: str | Path, folder: Path) -> Iterator[None]:
    """Makes the folder, and words any failure of the disk for the user."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UsageError(f"cannot write {name}: {error.strerror}; name another {flag}") from error


def table_row(cells: Sequence[str]) -> bytes:
    line = io.StringIO()
    csv.writer(line, delimiter="\t", lineterminator="\n").writerow(cells)
    return line.getvalue().encode()


def text_cell(text: str) -> str:
    """A user's text, in a form that neither a terminal nor a spreadsheet will obey."""
    return spreadsheet_safe(printable(text).replace("\n", "\\n"))
