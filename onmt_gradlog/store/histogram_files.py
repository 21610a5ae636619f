"""The histograms of one kind and one step, in a tensor file."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict, cast

import numpy as np
from numpy import ndarray
from safetensors import safe_open

from ..datatypes.histograms import BINS, Histograms
from .tensor_files import opened


class About(TypedDict):
    """What the file says beside its arrays."""

    names: Sequence[str]
    factor: float


def encode(found: Histograms) -> tuple[dict[str, ndarray], About]:
    """The arrays of the file, and its `about`. An empty bin takes only one bit."""
    is_filled = found.counts > 0
    counts = found.counts[is_filled]
    arrays: dict[str, ndarray] = {
        "first_bins": found.first_bins.astype(np.int16),
        "filled": np.packbits(is_filled, axis=1),
        "counts": counts.astype(np.min_scalar_type(counts.max(initial=0))),
        "ranges": found.ranges,
    }
    return arrays, {"names": found.names, "factor": found.factor}


def decode(file: safe_open, about: About) -> Histograms:
    is_filled = np.unpackbits(file.get_tensor("filled"), axis=1, count=BINS).astype(bool)
    counts = np.zeros(is_filled.shape, np.int64)
    counts[is_filled] = file.get_tensor("counts")
    return Histograms(
        names=tuple(about["names"]),
        first_bins=file.get_tensor("first_bins").astype(int),
        counts=counts,
        ranges=file.get_tensor("ranges"),
        sums=np.zeros((len(counts), 2)),  # These are not stored, since only TensorBoard shows them.
        factor=float(about["factor"]),
    )


def read(path: Path, name: str) -> tuple[ndarray, ndarray] | None:
    """The edges and the counts of one histogram, or None if the file has no such name."""
    with opened(path, "np") as (file, about):
        if about is None:  # Formats 1 and 2 hold the edges themselves.
            if f"{name}/edges" not in list(file.keys()):
                return None
            return file.get_tensor(f"{name}/edges"), file.get_tensor(f"{name}/counts")
        about = cast(About, about)
        return decode(file, about).edges_and_counts(name) if name in about["names"] else None
