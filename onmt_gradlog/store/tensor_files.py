"""Writing and opening safetensors files.

The library's writer gathers all the tensors in memory, ignores the umask and refuses tensors
that share storage. The format is a JSON header and raw bytes, so this one streams them.
"""

from __future__ import annotations

import functools
import json
import math
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING

from numpy import ndarray
from safetensors import SafetensorError, safe_open

from ..errors import NotRecorded, RunError
from ..util.messages import listed, nearest
from .folder import warn_damaged, whole_or_absent

if TYPE_CHECKING:
    import numpy as np
    import torch
    from torch import Tensor

_TYPE_CODES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "int64": "I64",
    "int32": "I32",
    "int16": "I16",
    "int8": "I8",
    "uint64": "U64",
    "uint32": "U32",
    "uint16": "U16",
    "uint8": "U8",
    "bool": "BOOL",
}


def dense_size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


class Content:
    """A file that is laid out but not yet written. `about` is anything that JSON can hold."""

    def __init__(self, tensors: Mapping[str, Tensor | ndarray], about: object = None) -> None:
        described = [(name, t, *_code_and_width(t.dtype)) for name, t in tensors.items()]
        described.sort(key=itemgetter(3), reverse=True)  # Widest first, so that all are aligned.
        header: dict[str, object] = {"__metadata__": {"about": json.dumps(about)}}
        offset = 0
        for name, tensor, code, width in described:
            start, offset = offset, offset + math.prod(tensor.shape) * width
            header[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": (start, offset)}
        encoded = json.dumps(header, separators=(",", ":"), check_circular=False).encode()
        encoded += b" " * (-len(encoded) % 8)
        self._header = struct.pack("<Q", len(encoded)) + encoded
        self._tensors = [tensor for _, tensor, _, _ in described]
        self.size = len(self._header) + offset

    def save(self, path: Path, durable: bool = False) -> None:
        with whole_or_absent(path, durable) as file:
            file.write(self._header)
            for tensor in self._tensors:
                file.write(_bytes(tensor))


@functools.cache
def _code_and_width(dtype: torch.dtype | np.dtype) -> tuple[str, int]:
    name = str(dtype).removeprefix("torch.")
    return ("C64", 8) if name.startswith("complex") else (_TYPE_CODES[name], dtype.itemsize)


def _bytes(tensor: Tensor | ndarray) -> memoryview | bytes:
    if isinstance(tensor, ndarray):
        return tensor.data if tensor.flags.c_contiguous and tensor.size else tensor.tobytes()
    import torch  # Not at the top: reading histograms must not load it.

    if tensor.dtype is torch.float32 and tensor.layout is torch.strided:
        return _bytes(tensor.numpy(force=True))
    if not tensor.numel():
        return b""
    dense = tensor.detach().to_dense()
    if dense.is_complex():
        dense = dense.resolve_conj().to(torch.complex64)  # The format has no other.
    flat = dense.contiguous().as_strided((dense.numel(),), (1,))
    return flat.view(torch.uint8).numpy(force=True).data


@contextmanager
def opened(path: Path, framework: str = "pt") -> Iterator[tuple[safe_open, object]]:
    """The library's handle and the file's `about`.

    A fault in either is a RunError. That includes an `about` that turns out, inside the block,
    not to have the form that the caller expects.
    """
    try:
        with safe_open(str(path), framework) as file:
            yield file, json.loads((file.metadata() or {}).get("about", "null"))
    except (SafetensorError, OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise RunError(f"{path} is damaged: {error}") from error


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
        kind, _, name = str(key).partition("/")
        if kind in self._damaged:
            raise self._damaged[kind]
        if key not in self._homes:
            raise NotRecorded(f"no tensor {key}; the nearest is {nearest(str(key), self)}")
        with opened(self._homes[key]) as (file, _):
            tensor = file.get_tensor(name)
        return tensor.float() if tensor.element_size() == 2 else tensor.clone()

    def __contains__(self, key: object) -> bool:
        return key in self._homes

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)

    def __repr__(self) -> str:
        return f"<{len(self):,} tensors: {listed(self, 2)}>"
