"""No command writes over a file that it was given, or that its config names."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from ..errors import UsageError

PARTIAL = ".partial"  # A file has this suffix until it is complete.


def refuse_to_overwrite(option: str, output: str | Path, inputs: Iterable[str | Path]) -> None:
    """An input that is a folder, such as an Eole model, stands for the files directly in it."""
    for given in inputs if os.path.isfile(output) else ():
        for file in Path(given).iterdir() if os.path.isdir(given) else [given]:
            if os.path.isfile(file) and os.path.samefile(file, output):
                raise UsageError(f"{option}: {output} is one of the inputs; name a new file")


def files_named_in(config: object) -> Iterator[str]:
    """Every text in a config, at any depth, that is the path of an existing file."""
    if isinstance(config, str):
        for path in {config, os.path.expanduser(os.path.expandvars(config))}:
            if os.path.isfile(path):
                yield path
    elif isinstance(config, Mapping | list | tuple):
        for item in config.values() if isinstance(config, Mapping) else config:
            yield from files_named_in(item)
