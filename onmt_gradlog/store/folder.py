"""The names inside a run folder, and which of its records each launch may show."""

import json
import math
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from ..errors import RunError

FORMAT_NAME = "onmt-gradlog"
FORMAT_VERSION = 1
MANIFEST = "manifest.json"
PARTIAL = ".partial"

_LAUNCH = re.compile(r"launch-(\d+)-step-(\d+)")


class DamageWarning(UserWarning):
    """Part of a run folder is unreadable, and was passed over."""


def warn_damaged(message: str) -> None:
    warnings.warn(message, DamageWarning, stacklevel=3)


@dataclass(frozen=True)
class Launch:
    path: Path
    number: int
    first_step: int
    hidden_from: float  # Where a later launch takes over.


def launch_name(number: int, first_step: int) -> str:
    return f"launch-{number:04d}-step-{first_step}"


def list_launches(root: Path) -> list[Launch]:
    """Oldest first."""
    found = [
        (int(match[1]), int(match[2]), path)
        for path in root.iterdir()
        if (match := _LAUNCH.fullmatch(path.name)) and path.is_dir()
    ]
    launches, hidden_from = [], math.inf
    for number, first_step, path in sorted(found, reverse=True):
        launches.append(Launch(path, number, first_step, hidden_from))
        hidden_from = min(hidden_from, first_step)
    return launches[::-1]


def is_run(root: Path) -> bool:
    return _format_version(root) is not None or bool(list_launches(root))


def check_readable(root: Path) -> None:
    """Raises unless `root` is a run in a format that this release knows."""
    try:
        if not root.is_dir():
            reason = "is a file, not a run folder" if root.exists() else "does not exist"
            raise RunError(f"{root} {reason}")
        if not is_run(root):
            inside = sorted(root.glob(f"*/{MANIFEST}"))
            hint = f"; did you mean {inside[0].parent}?" if inside else ""
            raise RunError(f"{root} is not a run folder: it has no gradlog {MANIFEST}{hint}")
    except OSError as error:
        raise RunError(f"cannot read {root}: {error.strerror}") from error
    version = _format_version(root)
    if version is None:
        warn_damaged(f"{root / MANIFEST} is damaged; reading the run as format {FORMAT_VERSION}")
    elif version > FORMAT_VERSION:
        raise RunError(
            f"{root} has the newer format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}: upgrade onmt-gradlog"
        )


def _format_version(root: Path) -> int | None:
    try:
        manifest = json.loads((root / MANIFEST).read_bytes())
        return int(manifest["version"]) if manifest["format"] == FORMAT_NAME else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


@contextmanager
def whole_or_absent(path: Path, durable: bool = False) -> Iterator[BinaryIO]:
    """A file that gets its name only once it is complete, with the umask's permissions."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        with open(partial, "w+b") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: object) -> None:
    with whole_or_absent(path, durable=True) as file:
        file.write(json.dumps(content, default=str).encode() + b"\n")
