"""Views of tensor files that read only what is asked for."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, overload

from ..errors import RunError
from ..records.rows import Sentence
from .folder import warn_damaged
from .tensor_files import opened

if TYPE_CHECKING:
    from torch import Tensor


class Tensors(Mapping[str, "Tensor"]):
    """Maps "<kind>/<parameter>" to a tensor. Half-precision ones come back as float32."""

    def __init__(self, files: Mapping[str, Path]) -> None:
        self._homes: dict[str, Path] = {}
        self._damaged: dict[str, RunError] = {}
        for kind, path in files.items():
            try:
                with opened(path, "np") as (file, _):
                    self._homes |= {f"{kind}/{name}": path for name in list(file.keys())}
            except RunError as error:
                warn_damaged(str(error))
                self._damaged[kind] = error

    def __getitem__(self, key: str) -> Tensor:
        kind, _, name = key.partition("/")
        if kind in self._damaged:
            raise self._damaged[kind]
        with opened(self._homes[key]) as (file, _):
            tensor = file.get_tensor(name)
        return tensor.float() if tensor.element_size() == 2 else tensor.clone()

    def __contains__(self, key: object) -> bool:
        return key in self._homes

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)


class Part(NamedTuple):
    """A file that holds the sentences from `start` up to, but not including, `stop`."""

    start: int
    stop: int
    path: Path


class Sentences(Sequence[Sentence]):
    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = sorted(parts)

    def __len__(self) -> int:
        return self._parts[-1].stop if self._parts else 0

    @overload
    def __getitem__(self, index: int) -> Sentence: ...
    @overload
    def __getitem__(self, index: slice) -> list[Sentence]: ...
    def __getitem__(self, index: int | slice) -> Sentence | list[Sentence]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        index = range(len(self))[index]
        part = self._parts[bisect_right(self._parts, index, key=lambda part: part.start) - 1]
        if not part.start <= index < part.stop:
            raise self._missing(index)
        with opened(part.path) as (file, about):
            return _sentence(file, index, about[index - part.start])

    def __iter__(self) -> Iterator[Sentence]:
        expected = 0
        for part in self._parts:
            if part.start != expected:
                raise self._missing(expected)
            with opened(part.path) as (file, about):
                for index, entry in enumerate(about, part.start):
                    yield _sentence(file, index, entry)
            expected = part.stop

    def _missing(self, index: int) -> RunError:
        return RunError(f"{self._parts[0].path.parent} is damaged: sentence {index} has no file")


def _sentence(file: Any, index: int, entry: dict[str, Any]) -> Sentence:
    states = {name: file.get_tensor(f"{index}/{name}").clone() for name in entry["states"]}
    return Sentence(entry["src"], entry["tgt"], entry["line"], states)
