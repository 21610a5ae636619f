"""Text and YAML files, read as people save them."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path

import yaml

from ..errors import UsageError

MAX_LINE = 100_000  # Characters.
MAX_YAML = 1_000_000
MAX_YAML_DEPTH = 40

# The first bytes of each format in which corpora are handed around.
_COMPRESSED = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bzip2",
    b"\xfd7zXZ": "xz",
    b"(\xb5/\xfd": "zstd",
    b"PK\x03\x04": "zip",
}


def read_lines(path: str | Path) -> Iterator[str]:
    """The lines of a UTF-8 file, without its byte-order mark and its line ends.

    A line past `MAX_LINE` is cut to one character more, so that it is never held whole.
    """
    number = 0
    try:
        end = line_end(path)
        with open(path, encoding="utf-8-sig", newline=end) as file:
            while line := file.readline(MAX_LINE + 1):
                yield line.rstrip("\r\n")
                while line and not line.endswith(end):
                    line = file.readline(MAX_LINE)
                number += 1
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        for mark, program in _COMPRESSED.items():
            if number == 0 and error.object.startswith(mark):
                raise UsageError(f"{path} is compressed with {program}; unpack it first") from None
        number += 1 + error.object.count(end.encode(), 0, error.start)
        raise UsageError(
            f"{path}, line {number}: byte 0x{error.object[error.start]:02x} is not UTF-8; "
            "save the file as UTF-8"
        ) from None


def lines_at(path: str | Path, numbers: Iterable[int]) -> dict[int, str]:
    """The lines with these numbers, from 1. It reads no further than the last of them."""
    wanted = set(numbers)
    if not Path(path).is_file():  # A pipe would lose what we read, or block.
        return {}
    lines = enumerate(islice(read_lines(path), max(wanted, default=0)), 1)
    return {number: line.strip() for number, line in lines if number in wanted}


def line_end(path: str | Path) -> str:
    """A lone CR ends lines only in a file without LF; elsewhere it would misalign a corpus."""
    if Path(path).exists() and not Path(path).is_file():
        return "\n"  # A pipe cannot be looked into first.
    with open(path, "rb") as file:
        start = file.read(1 << 20)
    return "\r" if b"\r" in start and b"\n" not in start else "\n"


def check_encoding(paths: Iterable[str | None]) -> None:
    """Raises for the first of these files that is not UTF-8."""
    for path in paths:
        if path and Path(path).is_file():
            deque(read_lines(path), maxlen=0)


def read_config(path: str | Path) -> str:
    lines, size = [], 0
    for line in read_lines(path):
        size += len(line) + 1
        if size > MAX_YAML or len(line) > MAX_LINE:
            raise UsageError(
                f"{path} is too large for a config: the limits are {MAX_YAML:,} characters, "
                f"and {MAX_LINE:,} in a line"
            )
        lines.append(line + "\n")
    return "".join(lines)


class _Loader(yaml.SafeLoader):
    """Reads `1e-3` as a number, as YAML 1.2 does; PyYAML alone makes it a string."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+0123456789."),
)


def parse_yaml(text: str, source: str) -> object:
    too_deep = UsageError(f"{source} is nested past the limit of {MAX_YAML_DEPTH} levels")
    try:
        content = yaml.load(text, _Loader)
    except RecursionError:
        raise too_deep from None
    except (yaml.YAMLError, ValueError) as error:
        # PyYAML's own message quotes the line, and configs can hold secrets.
        mark = getattr(error, "problem_mark", None)
        where = f"{source}, line {mark.line + 1}" if mark else source
        problem = getattr(error, "problem", None) or getattr(error, "reason", "a bad value")
        if "\xa0" in text:  # Pasting from a web page brings these, and no editor shows them.
            line = 1 + text.count("\n", 0, text.index("\xa0"))
            problem = f"{problem}. Line {line} has a no-break space, which YAML takes for a letter"
        raise UsageError(f"{where}: not valid YAML: {problem}") from None

    # Aliases can make a small file endless, or enormous, for whoever walks its content.
    level, size = [content], 0
    for _ in range(MAX_YAML_DEPTH):
        nested = [item for item in level if isinstance(item, dict | list)]
        size += sum(map(len, nested))
        if size > MAX_YAML:
            raise UsageError(f"{source} expands past the limit of {MAX_YAML:,} values")
        level = [v for item in nested for v in (item.values() if isinstance(item, dict) else item)]
    if level:
        raise too_deep
    return content


def for_json(value: object) -> object:
    """The value with text in place of whatever JSON cannot hold, such as a date or a function."""
    if isinstance(value, Mapping):
        return mapping_for_json(value)
    if isinstance(value, list | tuple):
        return [for_json(item) for item in value]
    if value is None or isinstance(value, int | float | str):
        return value
    return getattr(value, "__name__", None) or str(value)


def mapping_for_json(mapping: Mapping[str, object]) -> dict[str, object]:
    return {str(key): for_json(item) for key, item in mapping.items()}


def flattened(mapping: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    """The mapping with dotted keys, such as `encoder.layers`, in place of nesting."""
    flat: dict[str, object] = {}
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def spreadsheet_safe(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
