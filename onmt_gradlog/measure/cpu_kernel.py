"""Statistics, histogram counts, a copy and a difference, in one read of float32 memory.

Numba compiles the loop on first use and caches it. Values are taken a block at a time, so that
all the work after the read is done in cache, and are summed in float64, where no float32 can
overflow or underflow. Threads last for one call only, which keeps a fork safe.
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import intrinsic
from numpy import ndarray
from torch import Tensor

from .summaries import CODES, NOTHING, SHIFT, Summaries, starts_of

# What is measured: the source; the source, as it is copied; the source less the copy; and that
# difference, as it replaces the copy.
READ, COPY, SUBTRACT, SUBTRACT_AND_KEEP = range(4)

_BLOCK = 1024
_JOB = 1 << 21  # Values that one thread takes at a time.
_MAGNITUDE = 0x7FFFFFFF

# Sums may be reordered, for SIMD. NaN and infinity keep their meaning.
_compiled = numba.njit(
    nogil=True, cache=True, error_model="numpy", fastmath={"reassoc", "contract"}
)


def summarize(
    sources: Sequence[Tensor], bins: bool, mode: int = READ, copies: Sequence[Tensor] = ()
) -> Summaries:
    """The tensors must be contiguous float32 on the CPU, and each copy of its source's size."""
    jobs = np.array(
        [
            (s.data_ptr(), c.data_ptr(), s.numel())
            for s, c in zip(sources, copies or sources, strict=True)
        ]
    )
    per_source = np.maximum(1, -(-jobs[:, 2] // _JOB))
    starts, total = starts_of(per_source), int(jobs[:, 2].sum())
    if total > _JOB:
        jobs = jobs.repeat(per_source, axis=0)
        offsets = (np.arange(len(jobs)) - starts.repeat(per_source)) * _JOB
        jobs[:, :2] += 4 * offsets[:, None]
        jobs[:, 2] = np.minimum(jobs[:, 2] - offsets, _JOB)
    table = np.empty((len(jobs), len(NOTHING)))
    counts = np.zeros((len(jobs), CODES * bins), np.int64)

    def run(first: int, last: int) -> None:
        _run(jobs[first:last], mode, table[first:last], counts[first:last])

    threads = min(torch.get_num_threads(), total // _JOB)
    if threads > 1:
        cuts = [0, *np.flatnonzero(np.diff(starts_of(jobs[:, 2]) // _JOB)) + 1, len(jobs)]
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(run, cuts[:-1], cuts[1:]))
    else:
        run(0, len(jobs))
    return Summaries(table, counts if bins else None).joined(starts)


@intrinsic
def _pointer(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(address), generate


@_compiled
def _run(jobs: ndarray, mode: int, table: ndarray, counts: ndarray) -> None:
    scratch = np.empty(_BLOCK, np.float32)
    tallies = np.zeros((4, counts.shape[1]), np.uint32)
    for job in range(len(jobs)):
        size = jobs[job, 2]
        source = numba.carray(_pointer(jobs[job, 0]), size, np.float32)
        copy = numba.carray(_pointer(jobs[job, 1]), size, np.float32)
        count = zeros = 0
        mean = squares = 0.0
        lowest, highest = np.inf, -np.inf
        for start in range(0, size, _BLOCK):
            block, own = source[start : start + _BLOCK], copy[start : start + _BLOCK]
            if mode >= SUBTRACT:
                for i in range(len(block)):
                    scratch[i] = block[i] - own[i]
                block = scratch[: len(block)]
            if mode == COPY or mode == SUBTRACT_AND_KEEP:
                for i in range(len(block)):
                    own[i] = block[i]

            level, deviations, low, high, block_zeros = _moments(block)
            if not math.isfinite(deviations):
                block = _finite(block, scratch)
                if not len(block):
                    continue
                level, deviations, low, high, block_zeros = _moments(block)
            gap, share = level - mean, len(block) / (count + len(block))
            mean += gap * share
            squares += deviations + gap * gap * count * share
            count += len(block)
            zeros += block_zeros
            lowest, highest = min(lowest, low), max(highest, high)
            if tallies.size and block_zeros == len(block):
                tallies[0, 0] += block_zeros
            elif tallies.size:
                _tally(block.view(np.uint32), tallies)

        spread = math.sqrt(max(squares, 0.0))
        row = (1.0 * count, mean, spread, lowest, highest, 1.0 * zeros, 1.0 * (size - count))
        for column in range(len(row)):
            table[job, column] = row[column]
        for tally in tallies:
            for code in range(len(tally)):
                counts[job, code] += tally[code]
                tally[code] = 0


@_compiled
def _moments(block: ndarray) -> tuple[float, float, float, float, int]:
    """The mean, the sum of squared deviations, the minimum, the maximum and the zeros."""
    bits = block.view(np.int32)
    if bits[0] == 0 and bits[-1] == 0:  # Most of an embedding's gradient, and of its update.
        seen = np.int32(0)
        for i in range(len(bits)):
            seen = np.int32(seen | bits[i])
        if seen == 0:
            return 0.0, 0.0, 0.0, 0.0, len(bits)

    first = np.float64(block[0])  # Sums about a value of the block lose nothing to cancellation.
    total = squares = 0.0
    low, high, zeros = np.int32(_MAGNITUDE), np.int32(-_MAGNITUDE), np.int32(0)
    for i in range(len(block)):
        offset = np.float64(block[i]) - first
        total += offset
        squares += offset * offset
        key = _ordered(bits[i])
        low, high = min(low, key), max(high, key)
        zeros = np.int32(zeros + (block[i] == 0))
    shift = total / len(block)
    least, most = np.int32(_ordered(low)), np.int32(_ordered(high))
    return (
        first + shift,
        squares - total * shift,
        least.view(np.float32),
        most.view(np.float32),
        zeros,
    )


@_compiled
def _ordered(bits: Any) -> Any:
    """Integers that sort as their floats do, since only those have a minimum in SIMD."""
    return np.int32(bits ^ ((bits >> 31) & _MAGNITUDE))


@_compiled
def _finite(block: ndarray, into: ndarray) -> ndarray:
    kept = 0
    for i in range(len(block)):
        if math.isfinite(block[i]):
            into[kept] = block[i]
            kept += 1
    return into[:kept]


@_compiled
def _tally(bits: ndarray, tallies: ndarray) -> None:
    """Four tables in turn, so that a run of equal codes does not wait on one counter."""
    first, second, third, fourth = tallies[0], tallies[1], tallies[2], tallies[3]
    shift, one = np.uint32(SHIFT), np.uint32(1)
    for i in range(len(bits) // 4):
        first[bits[4 * i] >> shift] += one
        second[bits[4 * i + 1] >> shift] += one
        third[bits[4 * i + 2] >> shift] += one
        fourth[bits[4 * i + 3] >> shift] += one
    for i in range(len(bits) // 4 * 4, len(bits)):
        first[bits[i] >> shift] += one
