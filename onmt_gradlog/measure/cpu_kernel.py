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
from llvmlite import ir
from numba.extending import intrinsic
from numpy import ndarray
from torch import Tensor

from .summaries import CODES, NOTHING, SHIFT, Summaries, starts_of

# What is measured: the source's norm alone; the source; the source, as it is copied; the source
# less the copy; and that difference, as it replaces the copy.
NORM, READ, COPY, SUBTRACT, SUBTRACT_AND_KEEP = range(5)

_BLOCK = 256
_AHEAD = 1024  # Values. Memory is asked for these early, so that reading overlaps the arithmetic.
_JOB = 1 << 20  # Values that one thread takes at a time.
_MAGNITUDE = 0x7FFFFFFF

# Sums may be reordered, for SIMD. NaN and infinity keep their meaning.
_compiled = numba.njit(
    nogil=True, cache=True, error_model="numpy", fastmath={"reassoc", "contract"}
)


def summarize(
    sources: Sequence[Tensor],
    bins: bool,
    mode: int = READ,
    copies: Sequence[Tensor] = (),
    parts: Sequence[int] = (),
) -> Summaries:
    """The tensors must be contiguous float32 on the CPU, and each copy of its source's size.

    With `parts`, each source is cut into that many equal ones, which get a row each.
    """
    spans = [(source.data_ptr(), source.numel()) for source in sources]
    if parts:
        cut = zip(spans, parts, strict=True)
        spans = [(at + 4 * i * (size // n), size // n) for (at, size), n in cut for i in range(n)]
    jobs = np.empty((len(spans), 3), np.int64)
    jobs[:, ::2] = spans
    jobs[:, 1] = [copy.data_ptr() for copy in copies] if copies else jobs[:, 0]
    if sum(size for _, size in spans) > _JOB:
        return _in_threads(jobs, mode, bins)
    table, counts = _results(len(jobs), bins)
    _run(jobs, mode, table, counts)
    return Summaries(table, counts if bins else None)


def _in_threads(wholes: ndarray, mode: int, bins: bool) -> Summaries:
    per_whole = np.maximum(1, -(-wholes[:, 2] // _JOB))
    starts, jobs = starts_of(per_whole), wholes.repeat(per_whole, axis=0)
    offsets = (np.arange(len(jobs)) - starts.repeat(per_whole)) * _JOB
    jobs[:, :2] += 4 * offsets[:, None]
    jobs[:, 2] = np.minimum(jobs[:, 2] - offsets, _JOB)
    table, counts = _results(len(jobs), bins)
    cuts = [0, *np.flatnonzero(np.diff(starts_of(jobs[:, 2]) // _JOB)) + 1, len(jobs)]

    turns, threads = iter(list(map(slice, cuts, cuts[1:]))), torch.get_num_threads()

    def work() -> None:
        for turn in turns:
            _run(jobs[turn], mode, table[turn], counts[turn])

    with ThreadPoolExecutor(threads) as pool:
        helpers = [pool.submit(work) for _ in range(min(threads, len(cuts) - 1) - 1)]
        work()
        for helper in helpers:
            helper.result()
    return Summaries(table, counts if bins else None).joined(starts)


def _results(jobs: int, bins: bool) -> tuple[ndarray, ndarray]:
    return np.empty((jobs, len(NOTHING))), np.zeros((jobs, CODES * bins), np.int32)


def _intrinsic(typer: Any) -> Any:
    """Untyped, since callers leave out the first argument."""
    return intrinsic(typer)


@_intrinsic
def _pointer(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(address), generate


@_intrinsic
def _prefetch(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = builder.inttoptr(args[0], context.get_value_type(numba.types.voidptr))
        # For reading, into the second cache, as data.
        hints = [context.get_constant(numba.int32, hint) for hint in (0, 2, 1)]
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, *(hint.type for hint in hints)])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind)
        builder.call(function, [pointer, *hints])

    return numba.types.void(address), generate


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
            for line in range(0, 4 * _BLOCK, 64):
                _prefetch(jobs[job, 0] + 4 * (start + _AHEAD) + line)
                if mode >= COPY:
                    _prefetch(jobs[job, 1] + 4 * (start + _AHEAD) + line)
            if mode >= SUBTRACT:
                for i in range(len(block)):
                    scratch[i] = block[i] - own[i]
                block = scratch[: len(block)]
            if mode in (COPY, SUBTRACT_AND_KEEP):
                for i in range(len(block)):
                    own[i] = block[i]

            if mode == NORM:  # As if the mean were 0, which gives the same norm.
                level, deviations, low, high, block_zeros = 0.0, _sum_of_squares(block), 0.0, 0.0, 0
            else:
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
        for code in range(tallies.shape[1]):
            counts[job, code] = (
                tallies[0, code] + tallies[1, code] + tallies[2, code] + tallies[3, code]
            )
        tallies.fill(0)


@_compiled
def _sum_of_squares(block: ndarray) -> Any:
    total = np.float64(0)
    for i in range(len(block)):
        total += np.float64(block[i]) * np.float64(block[i])
    return total


@_compiled
def _moments(block: ndarray) -> tuple[Any, ...]:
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
