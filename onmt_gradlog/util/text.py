"""Text and YAML files, read as people save them."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from ..errors import UsageError

_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def read_lines(path: str | Path) -> Iterator[str]:
    """The lines of a UTF-8 file, without its byte-order mark and its line ends."""
    try:
        # Latin-1 passes every byte through, so that a decoding error can name its line.
        with open(path, encoding="latin-1", newline=_line_end(path)) as file:
            for number, line in enumerate(file, 1):
                yield _decode(line.encode("latin-1"), path, number)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error


def _line_end(path: str | Path) -> str:
    """A lone CR ends lines only in a file without LF; elsewhere it would misalign a corpus."""
    if Path(path).exists() and not Path(path).is_file():
        return "\n"  # A pipe cannot be looked into first.
    with open(path, "rb") as file:
        start = file.read(1 << 20)
    return "\r" if b"\r" in start and b"\n" not in start else "\n"


def _decode(line: bytes, path: str | Path, number: int) -> str:
    if b"\0" in line or line.startswith(_WIDE_MARKS):
        raise UsageError(f"{path}, line {number}: UTF-16 or binary data; save the file as UTF-8")
    try:
        return line.decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        raise UsageError(
            f"{path}, line {number}: byte 0x{byte:02x} is not UTF-8; save the file as UTF-8"
        ) from None


def read_text(path: str | Path) -> str:
    return "".join(line + "\n" for line in read_lines(path))


class _Loader(yaml.SafeLoader):
    """Reads `1e-3` as a number, as YAML 1.2 does; PyYAML alone makes it a string."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+0123456789."),
)


def parse_yaml(text: str, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        # PyYAML's own message quotes the line, and configs can hold secrets.
        mark = getattr(error, "problem_mark", None)
        where = f"{source}, line {mark.line + 1}" if mark else source
        problem = getattr(error, "problem", None) or getattr(error, "reason", "a bad value")
        raise UsageError(f"{where}: not valid YAML: {problem}") from None
