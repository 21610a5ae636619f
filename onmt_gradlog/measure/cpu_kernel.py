"""Statistics, histogram counts, a copy and a difference, in one read of float32 memory.

This deals the work out to threads, and `cpu_loops` does it.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from . import cpu_loops
from .cpu_loops import COPY, NORM, READ, SUBTRACT, SUBTRACT_AND_KEEP, Joined
from .summaries import CODES, NONFINITE, NOTHING, Norms, Summaries

__all__ = ["COPY", "READ", "SUBTRACT", "SUBTRACT_AND_KEEP", "norms", "summarize"]

_JOB = 1 << 18  # Values that one thread takes at a time.
# Torch uses its threads for a tensor of more values than this. We use them only where it does,
# since threads that have started do not survive a fork.
_TORCHS_GRAIN = 1 << 15


class _Plan(NamedTuple):
    """How the values of some tensors are cut into jobs for the threads."""

    jobs: ndarray  # For each: its tensor, its part, its first value and its number of values.
    parts: int
    is_worth_threads: bool


def summarize(
    sources: Sequence[Tensor],
    bins: bool,
    mode: int = READ,
    copies: Sequence[Tensor] = (),
    parts: Sequence[int] = (),
) -> Summaries:
    """The tensors must be contiguous float32 on the CPU, and each copy of its source's size.

    `parts` says, for each source, into how many equal parts to cut it for `part_norms`, or 0.
    """
    counts = np.zeros((len(sources), CODES if bins else 0), np.int64)
    table, _, part_norms = _run(sources, mode, counts, copies, parts)
    return Summaries(table, counts if bins else None, part_norms if len(part_norms) else None)


def norms(sources: Sequence[Tensor]) -> Norms:
    table, values, _ = _run(sources, NORM, np.zeros((len(sources), 0), np.int64), (), ())
    return Norms(values, table[:, NONFINITE])


def _run(
    sources: Sequence[Tensor],
    mode: int,
    counts: ndarray,
    copies: Sequence[Tensor],
    parts: Sequence[int],
) -> Joined:
    plan = _plan(tuple(map(Tensor.numel, sources)), tuple(parts))
    addresses = np.fromiter(map(Tensor.data_ptr, [*sources, *(copies or sources)]), np.int64)
    rows = np.empty((len(plan.jobs), len(NOTHING)))
    taken = np.zeros(1, np.int64)
    if plan.is_worth_threads and torch.get_num_threads() > 1:
        arrays = plan.jobs, taken, addresses, rows, counts
        _on_torchs_threads(len(plan.jobs), *counts.shape, mode, *(a.ctypes.data for a in arrays))
    try:
        # This takes whatever jobs are left.
        cpu_loops.take_jobs(plan.jobs, taken, addresses, mode, rows, counts)
        return cpu_loops.join(plan.jobs, rows, len(sources), plan.parts)
    except SystemError as error:
        # Numba wraps whatever a signal handler raises, as on Ctrl-C, and at times more than once.
        cause: BaseException | None = error
        while isinstance(cause, SystemError):
            cause = cause.__cause__ or cause.__context__
        if isinstance(cause, KeyboardInterrupt | SystemExit):
            raise cause from None
        raise


def _on_torchs_threads(*numbers: int) -> None:
    """After each operation, torch's threads spin on their cores for some milliseconds.

    Threads of our own would have to wait for those cores. So we give the jobs to torch's threads,
    through the OpenMP library that it has loaded. A build of torch without one does nothing here.
    """
    if parallel := _openmp_parallel():
        argument = (ctypes.c_int64 * len(numbers))(*numbers)
        parallel(cpu_loops.take_jobs_in_c.ctypes, argument, torch.get_num_threads(), 0)


@functools.cache
def _openmp_parallel() -> Callable[..., object] | None:
    """What a compiler calls for `#pragma omp parallel`."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


@functools.lru_cache(maxsize=16)
def _plan(sizes: tuple[int, ...], parts: tuple[int, ...]) -> _Plan:
    jobs, numbered = [], 0
    for tensor, (size, count) in enumerate(zip(sizes, parts or [0] * len(sizes), strict=True)):
        length = size // (count or 1)
        for part in range(count or 1):
            for start in range(0, length, _JOB):
                number = numbered + part if count else -1
                jobs.append((tensor, number, part * length + start, min(_JOB, length - start)))
        numbered += count
    is_worth_threads = sum(sizes) >= 2 * _JOB and max(sizes) > _TORCHS_GRAIN
    return _Plan(np.array(jobs, np.int64).reshape(-1, 4), numbered, is_worth_threads)
