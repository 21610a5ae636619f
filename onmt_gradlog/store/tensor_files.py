"""Writing and opening safetensors files.

The library's writer gathers all the tensors in memory, ignores the umask and refuses tensors
that share storage. The format is a JSON header and raw bytes, so this one streams them.
"""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy import ndarray
from safetensors import SafetensorError, safe_open

from ..errors import RunError
from .folder import whole_or_absent

if TYPE_CHECKING:
    from torch import Tensor

_TYPE_CODES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "complex64": "C64",
    "int64": "I64",
    "int32": "I32",
    "int16": "I16",
    "int8": "I8",
    "uint8": "U8",
    "bool": "BOOL",
}


def dense_size(tensors: Mapping[str, Tensor | ndarray]) -> int:
    return sum(math.prod(tensor.shape) * tensor.itemsize for tensor in tensors.values())


def save(
    path: Path, tensors: Mapping[str, Tensor | ndarray], about: Any = None, durable: bool = False
) -> None:
    """`about` is anything that JSON can hold; `opened` gives it back."""
    # Wide types first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)
    header: dict[str, Any] = {"__metadata__": {"about": json.dumps(about)}}
    offset = 0
    for name, tensor in ordered:
        end = offset + dense_size({name: tensor})
        code = _TYPE_CODES[str(tensor.dtype).removeprefix("torch.")]
        header[name] = {"dtype": code, "shape": list(tensor.shape), "data_offsets": [offset, end]}
        offset = end
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    with whole_or_absent(path, durable) as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        for _, tensor in ordered:
            file.write(tensor.tobytes() if isinstance(tensor, ndarray) else _bytes(tensor))


def _bytes(tensor: Tensor) -> memoryview | bytes:
    import torch  # Not at the top: reading histograms must not load it.

    if not tensor.numel():
        return b""
    dense = tensor.detach().to_dense().contiguous()
    flat = dense.as_strided((dense.numel(),), (1,))
    return flat.view(torch.uint8).numpy(force=True).data


@contextmanager
def opened(path: Path, framework: str = "pt") -> Iterator[tuple[Any, Any]]:
    """The library's handle and the file's `about`. Any fault in the file is a RunError."""
    try:
        with safe_open(str(path), framework) as file:
            yield file, json.loads((file.metadata() or {}).get("about", "null"))
    except (SafetensorError, OSError, json.JSONDecodeError) as error:
        raise RunError(f"{path} is damaged: {error}") from error
