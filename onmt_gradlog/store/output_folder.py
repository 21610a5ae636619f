"""Several files that a command writes into a folder of the user's, all of them or none.

The folder may hold other files of the same names. So we keep a list of what we wrote there, and
replace only a file that is on the list and has not been changed since.
"""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import UsageError
from ..util.overwriting import PARTIAL
from .folder import write_json

WRITTEN = ".gradlog-written.json"


def refuse_foreign_files(option: str, folder: Path, names: Iterable[str]) -> None:
    written = _written(folder)
    for name in names:
        path = folder / name
        if os.path.lexists(path) and (path.is_symlink() or written.get(name) != _stamp(path)):
            raise UsageError(
                f"{option}: {path} exists, and is not as onmt-gradlog wrote it. Move it away, or "
                "name another folder"
            )


@contextmanager
def replacing_together(option: str, folder: Path) -> Iterator[Path]:
    """Yields an empty folder to write into. Only when all is on the disk do the files move out."""
    with tempfile.TemporaryDirectory(PARTIAL, ".gradlog-", folder) as temporary:
        staging = Path(temporary)
        yield staging
        stamps = {path.name: _stamp(path) for path in staging.iterdir()}
        for name in stamps:
            with open(staging / name, "rb") as file:
                os.fsync(file.fileno())
        refuse_foreign_files(option, folder, stamps)
        write_json(staging / WRITTEN, _written(folder) | stamps)
        for name in stamps:  # A new source must never stand beside an old target.
            (folder / name).unlink(missing_ok=True)
        for name in (WRITTEN, *stamps):
            os.replace(staging / name, folder / name)


def _written(folder: Path) -> dict[str, list[int]]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / WRITTEN).read_bytes()))
    return {}


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]
