"""Norms, summaries and inner products of any tensors, each by the kernel that suits it."""

import functools
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from ..util.messages import logger
from . import torch_kernel
from .summaries import Norms, Summaries, of_zeros
from .values import alike, dense, on_host, stored_values

_DOT_PIECE = 1 << 20


@functools.cache
def cpu_kernel() -> ModuleType | None:
    """Loaded by the first CPU tensor, so that a run on a GPU never imports Numba."""
    try:
        return import_module(".cpu_kernel", __package__)
    except (ImportError, RuntimeError) as error:  # The second: it has nowhere to cache.
        logger.debug("gradlog measures without Numba: %s", error)
        return None


def _kernel_for(tensors: Sequence[Tensor]) -> ModuleType | None:
    """The CPU kernel, if it can read the memory of all these as it lies."""
    for tensor in tensors:
        if not (
            type(tensor) in (Tensor, nn.Parameter)
            and tensor.is_cpu
            and tensor.dtype is torch.float32
            and tensor.layout is torch.strided
            and tensor.is_contiguous()
            and not tensor.is_neg()
        ):
            return None
    return cpu_kernel() if tensors else None


def summarize(tensors: Sequence[Tensor], bins: bool = False, fused: bool = True) -> Summaries:
    """A row for each tensor. `fused` is false for the host's copies of a GPU's tensors."""
    if fused and (kernel := _kernel_for(tensors)):
        return kernel.summarize(tensors, bins)
    if not tensors:
        return Summaries.empty(0, bins)
    vectors, omitted = zip(*map(stored_values, tensors), strict=True)
    order, parts = [], []
    for indices in alike(vectors):
        group = [vectors[index] for index in indices]
        kernel = (fused and _kernel_for(group)) or torch_kernel
        parts.append(kernel.summarize(group, bins))
        order += indices
    result = Summaries.stacked(parts).take(np.argsort(order))
    return result | of_zeros(np.array(omitted), bins) if any(omitted) else result


def norms(tensors: Sequence[Tensor]) -> Norms:
    """One read of each tensor. A finite sum of squares also proves every value finite."""
    if kernel := _kernel_for(tensors):
        return kernel.summarize(tensors, False, kernel.NORM).norms
    if all(tensor.is_cpu for tensor in tensors):
        return summarize(tensors).norms
    vectors = [stored_values(tensor)[0] for tensor in tensors]
    found = Norms(np.empty(len(vectors)), np.zeros(len(vectors)))
    for indices in alike(vectors):
        found.values[indices] = torch_kernel.trusted_norms([vectors[index] for index in indices])
    if doubtful := np.flatnonzero(np.isnan(found.values)).tolist():
        again = summarize([vectors[index] for index in doubtful]).norms
        found.values[doubtful], found.nonfinite[doubtful] = again
    return found


def norms_of_parts(tensors: Sequence[Tensor], parts: Sequence[int]) -> ndarray:
    """Each tensor's rows are cut into that many equal parts."""
    if kernel := _kernel_for(tensors):
        return kernel.summarize(tensors, False, kernel.NORM, parts=parts).norms.values
    cut = zip(dense(tensors), parts, strict=True)
    return norms([part for tensor, count in cut for part in tensor.chunk(count)]).values


def copy_and_summarize(tensors: Sequence[Tensor], copies: list[Tensor], bins: bool) -> Summaries:
    """`copies` come from `buffers_like`."""
    if kernel := _kernel_for(tensors):
        return kernel.summarize(tensors, bins, kernel.COPY, copies)
    torch._foreach_copy_(copies, dense(tensors))
    return summarize(copies, bins)


def summarize_change(
    tensors: Sequence[Tensor], copies: list[Tensor], bins: bool, keep: bool
) -> Summaries:
    """Of each tensor less its earlier copy. With `keep`, that change then replaces the copy."""
    if kernel := _kernel_for(tensors):
        if any(
            t.shape != copy.shape or not copy.is_cpu
            for t, copy in zip(tensors, copies, strict=True)
        ):
            raise ValueError("a parameter changed its shape during the step")
        mode = kernel.SUBTRACT_AND_KEEP if keep else kernel.SUBTRACT
        return kernel.summarize(tensors, bins, mode, copies)
    torch._foreach_neg_(copies)
    torch._foreach_add_(copies, dense(tensors))
    return summarize(copies, bins)


def dots(lefts: Sequence[Tensor], rights: Sequence[Tensor]) -> ndarray:
    """Inner products, summed in float64."""
    owners, products = [], []
    for index, pair in enumerate(zip(lefts, rights, strict=True)):
        left, right = (stored_values(side)[0].split(_DOT_PIECE) for side in dense(pair))
        for a, b in zip(left, right, strict=True):
            owners.append(index)
            products.append(_in_float64(a).dot(_in_float64(b)))
    values = [product.numpy() for product in on_host(products)]
    return np.bincount(np.array(owners, int), np.array(values), minlength=len(lefts))


def _in_float64(vector: Tensor) -> Tensor:
    try:
        return vector.double()
    except TypeError:  # As MPS refuses the type.
        return vector.cpu().double()
