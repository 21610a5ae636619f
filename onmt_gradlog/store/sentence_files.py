"""Sentences in tensor files: their form there, and a view that reads only what is asked for."""

from __future__ import annotations

import functools
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, overload

from ..datatypes.states import ATTENTION, ENCODER, ENCODER_FINAL, Origin, Sentence, StateKey
from ..errors import RunError
from .tensor_files import opened

if TYPE_CHECKING:
    from torch import Tensor

PER_FILE = 64
_FIELDS = ("src", "tgt", "line", "origin", "src_unknown", "tgt_unknown", "alternatives")


def encode(sentences: Sequence[Sentence], first: int) -> tuple[dict[str, Tensor], Any]:
    """The tensors of one file, and its `about`."""
    tensors: dict[str, Any] = {}
    keys: dict[str, Any] = {}
    entries = []
    for index, sentence in enumerate(sentences, first):
        tensors |= {f"{index}/{name}": state for name, state in sentence.states.items()}
        if sentence.log_probs is not None:
            tensors[f"{index}/log_probs"] = sentence.log_probs
        entry = {field: getattr(sentence, field) for field in _FIELDS}
        entries.append(
            entry | {"states": [*sentence.states], "log_probs": f"{index}/log_probs" in tensors}
        )
        keys |= sentence.state_keys
    return tensors, {"sentences": entries, "states": keys}


class Part(NamedTuple):
    """A file that holds the sentences from `start` up to, but not including, `stop`."""

    start: int
    stop: int
    path: Path


class Sentences(Sequence[Sentence]):
    """The sentences of one step. Each is read from its file when it is asked for."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = sorted(parts)

    def __len__(self) -> int:
        return self._parts[-1].stop if self._parts else 0

    def __repr__(self) -> str:
        return f"<{len(self):,} sentences, read when asked for>"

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
            entries, keys = _contents(about)
            return _sentence(file, index, entries[index - part.start], keys)

    def __iter__(self) -> Iterator[Sentence]:
        expected = 0
        for part in self._parts:
            if part.start != expected:
                raise self._missing(expected)
            with opened(part.path) as (file, about):
                entries, keys = _contents(about)
                for index, entry in enumerate(entries, part.start):
                    yield _sentence(file, index, entry, keys)
            expected = part.stop

    def _missing(self, index: int) -> RunError:
        return RunError(f"{self._parts[0].path.parent} is damaged: sentence {index} has no file")


def _contents(about: Any) -> tuple[list[Any], dict[str, StateKey]]:
    if isinstance(about, list):
        return about, {name: _format_1_key(name) for entry in about for name in entry["states"]}
    size = len(StateKey._fields)
    return about["sentences"], {n: StateKey(*key[:size]) for n, key in about["states"].items()}


def _sentence(file: Any, index: int, entry: Any, keys: dict[str, StateKey]) -> Sentence:
    origin = entry.get("origin")
    return Sentence(
        list(map(str, entry["src"])),
        list(map(str, entry["tgt"])),
        entry["line"],
        {name: file.get_tensor(f"{index}/{name}").clone() for name in entry["states"]},
        Origin(*origin) if origin else None,
        file.get_tensor(f"{index}/log_probs").clone() if entry.get("log_probs") else None,
        entry.get("src_unknown", []),
        entry.get("tgt_unknown", []),
        {name: keys[name] for name in entry["states"]},
        list(map(dict, entry.get("alternatives", []))),
    )


@functools.cache
def _format_1_key(name: str) -> StateKey:
    """Format 1 kept a state's name alone."""
    for key in (ATTENTION, ENCODER_FINAL):
        if name == key.name:
            return key
    if not (match := re.fullmatch(r"(\w+)\.(?:l(\d+)(_reverse)?\.)?(\w+)", name)):
        raise ValueError(f"{name!r} is no state")
    side, layer, reverse, signal = match.groups()
    number = None if layer is None else int(layer)
    return StateKey(
        side, signal, "src" if side == ENCODER else "tgt", "units", number, bool(reverse)
    )
