"""What a loop says of the rows of its next forward pass."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass
class BatchLabels:
    """What `log_batch` was given. Each field has an entry for each row, or is None."""

    lengths: list[int] | None = None
    tokens: list[list[str]] | None = None  # Without padding.


def checked_labels(tokens: Any, lengths: Any) -> BatchLabels:
    """Raises a ValueError that says what is wrong."""
    try:
        if tokens is not None and any(isinstance(row, str) for row in tokens):
            raise TypeError
        rows = None if tokens is None else [list(map(str, _as_list(row))) for row in tokens]
        sizes = list(map(len, rows or ())) if lengths is None else list(map(int, _as_list(lengths)))
    except (TypeError, ValueError):
        raise ValueError("tokens takes a list of strings per row, and lengths a number") from None
    if not sizes or min(sizes) < 0:
        raise ValueError("there must be a row, and no length under 0")
    if rows is None:
        return BatchLabels(sizes)
    if len(rows) != len(sizes) or any(len(r) < size for r, size in zip(rows, sizes, strict=True)):
        raise ValueError("tokens and lengths do not fit each other")
    return BatchLabels(sizes, [row[:size] for row, size in zip(rows, sizes, strict=True)])


def _as_list(values: Any) -> Any:
    return values.tolist() if isinstance(values, Tensor) else values
