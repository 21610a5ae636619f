"""What `-output` names."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ..errors import UsageError
from ..store.folder import whole_or_absent
from ..util.messages import format_bytes, printable


@contextmanager
def output_file(name: str | Path) -> Iterator[BinaryIO]:
    path = Path(name).resolve()
    if path.exists() and not path.is_file():
        raise UsageError(f"-output: {name} exists and is not a file")
    with _writing(name, path.parent), whole_or_absent(path) as file:
        yield file
    print(printable(f"Wrote {name} ({format_bytes(path.stat().st_size)})"))


@contextmanager
def output_folder(name: str) -> Iterator[Path]:
    with _writing(name, Path(name)):
        yield Path(name)
    print(printable(f"Wrote {name}"))


@contextmanager
def _writing(name: str | Path, folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UsageError(f"cannot write {name}: {error.strerror}; name another -output") from error
