"""The CPU kernel's loops, which Numba compiles on first use and caches.

Values are taken a block at a time, so that all the work after the read is done in cache, and are
summed in float64, where no float32 can overflow or underflow.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from ctypes import c_void_p
from types import NoneType
from typing import TYPE_CHECKING, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from numpy import ndarray

from .summaries import COUNT, HIGH, LOW, MEAN, NONFINITE, NOTHING, SHIFT, SPREAD, ZEROS

if TYPE_CHECKING:
    from numba.core.base import BaseContext
    from numba.core.types import Type
    from numba.core.typing import Signature

    # An intrinsic gets the types of its arguments. It returns its signature, and a function that
    # writes its machine code.
    Intrinsic = tuple[Signature, Callable[..., ir.Value | None]]

_Result = TypeVar("_Result")
# The tensors' summaries, their norms, and the norms of their parts.
Joined = tuple[ndarray, ndarray, ndarray]

# What is measured: the source's norm alone; the source; the source, as it is copied; the source
# less the copy; and that difference, as it replaces the copy.
NORM, READ, COPY, SUBTRACT, SUBTRACT_AND_KEEP = range(5)

_BLOCK = 4096
_STAGGER = 272  # Between tables of counters, which would else compete for the same cache lines.
_MAGNITUDE = 0x7FFFFFFF

# Sums may be reordered, for SIMD. NaN and infinity keep their meaning.
_compiled = numba.njit(
    nogil=True, cache=True, error_model="numpy", fastmath={"reassoc", "contract"}
)


def _intrinsic(returns: type[_Result]) -> Callable[[object], Callable[..., _Result]]:
    """Numba's decorator, typed for callers: they give values, and leave out the first argument."""
    return cast(Callable[[object], Callable[..., _Result]], intrinsic)


@_intrinsic(returns=c_void_p)
def _pointer(context: object, address: Type) -> Intrinsic:
    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        return builder.inttoptr(args[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(address), generate


@_intrinsic(returns=NoneType)
def _prefetch(context: object, address: Type) -> Intrinsic:
    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        pointer = builder.inttoptr(args[0], context.get_value_type(numba.types.voidptr))
        # For reading, into the second cache, as data.
        hints = [context.get_constant(numba.int32, hint) for hint in (0, 2, 1)]
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, *(hint.type for hint in hints)])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind)
        builder.call(function, [pointer, *hints])

    return numba.types.void(address), generate


@_intrinsic(returns=int)
def _add_atomically(context: object, vector: Type, index: Type, amount: Type) -> Intrinsic:
    """To an int64 that other threads add to as well. Returns its earlier value."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        data = context.make_array(vector)(context, builder, args[0]).data
        return builder.atomic_rmw("add", builder.gep(data, [args[1]]), args[2], "monotonic")

    return numba.int64(vector, numba.int64, numba.int64), generate


@_compiled
def take_jobs(
    jobs: ndarray, taken: ndarray, addresses: ndarray, mode: int, rows: ndarray, counts: ndarray
) -> None:
    """Gives each job its row, and adds to its tensor's counts. Any number of threads may run it.

    `addresses` holds those of the sources, and then those of the copies.
    """
    scratch = np.empty(_BLOCK, np.float32)
    codes = counts.shape[1]  # 0 without histograms.
    tallies = np.zeros((4, codes + _STAGGER if codes else 0), np.uint32)
    while True:
        job = _add_atomically(taken, 0, 1)
        if job >= len(jobs):
            return
        tensor, _, start, size = jobs[job]
        source, copy = addresses[tensor] + 4 * start, addresses[len(counts) + tensor] + 4 * start
        _read(source, copy, size, mode, rows[job], tallies, scratch)
        of_tensor = counts[tensor]
        for code in range(len(of_tensor)):
            found = tallies[0, code] + tallies[1, code] + tallies[2, code] + tallies[3, code]
            if found:
                _add_atomically(of_tensor, code, found)
                tallies[:, code] = 0


@_compiled
def join(jobs: ndarray, rows: ndarray, tensors: int, parts: int) -> Joined:
    """Adds up in one order, however the jobs were dealt."""
    table, norms, squares = np.empty((tensors, len(NOTHING))), np.empty(tensors), np.zeros(parts)
    for tensor in range(tensors):
        _clear(table[tensor])
    for job in range(len(jobs)):
        row, whole, part = rows[job], table[jobs[job, 0]], jobs[job, 1]
        _merge(whole, row[COUNT], row[MEAN], row[SPREAD], row[LOW], row[HIGH], row[ZEROS])
        whole[NONFINITE] += row[NONFINITE]
        if part >= 0:
            squares[part] += row[SPREAD] + row[COUNT] * row[MEAN] ** 2
    for tensor in range(tensors):
        whole = table[tensor]
        whole[SPREAD] = math.sqrt(max(whole[SPREAD], 0.0))
        norms[tensor] = math.hypot(whole[SPREAD], math.sqrt(whole[COUNT]) * whole[MEAN])
    for part in range(parts):
        squares[part] = math.sqrt(max(squares[part], 0.0))
    return table, norms, squares


@_compiled
def _clear(row: ndarray) -> None:
    for column in range(len(NOTHING)):
        row[column] = NOTHING[column]


@_compiled
def _merge(
    row: ndarray, count: float, mean: float, squares: float, low: float, high: float, zeros: float
) -> None:
    """Chan, Golub and LeVeque, 1979. Until `join` is done, SPREAD holds its own square."""
    if count:
        gap, share = mean - row[MEAN], count / (row[COUNT] + count)
        row[MEAN] += gap * share
        row[SPREAD] += squares + gap * gap * row[COUNT] * share
        row[COUNT] += count
        row[ZEROS] += zeros
        row[LOW], row[HIGH] = min(row[LOW], low), max(row[HIGH], high)


@_compiled
def _read(
    source_at: int,
    copy_at: int,
    size: int,
    mode: int,
    row: ndarray,
    tallies: ndarray,
    scratch: ndarray,
) -> None:
    source = numba.carray(_pointer(source_at), size, np.float32)
    copy = numba.carray(_pointer(copy_at), size, np.float32)
    _clear(row)
    for start in range(0, size, _BLOCK):
        block, of_copy = source[start : start + _BLOCK], copy[start : start + _BLOCK]
        if mode == NORM:  # As if the mean were 0, which gives the same norm.
            mean, squares, low, high, zeros = 0.0, _sum_of_squares(block), 0.0, 0.0, 0
        elif mode == READ:
            mean, squares, low, high, zeros = _moments(block, None, None)
        elif mode == COPY:
            mean, squares, low, high, zeros = _moments(block, None, of_copy)
        else:
            mean, squares, low, high, zeros = _moments(block, of_copy, scratch)
            block = scratch[: len(block)]
            if mode == SUBTRACT_AND_KEEP:
                for i in range(len(block)):
                    of_copy[i] = block[i]
        if not math.isfinite(squares):
            block = _finite(block, scratch)
            if not len(block):
                continue
            mean, squares, low, high, zeros = _moments(block, None, None)
        _merge(row, 1.0 * len(block), mean, squares, low, high, 1.0 * zeros)
        if tallies.size and zeros == len(block):  # Most of an embedding's gradient.
            tallies[0, 0] += zeros
        elif tallies.size:
            _tally(block.view(np.uint32), tallies, source_at + 4 * (start + _BLOCK))
    row[NONFINITE] = size - row[COUNT]


@_compiled
def _sum_of_squares(block: ndarray) -> float:
    total = np.float64(0)
    for i in range(len(block)):
        total += np.float64(block[i]) * np.float64(block[i])
    return total


@_compiled
def _moments(
    block: ndarray, less: ndarray | None, into: ndarray | None
) -> tuple[float, float, float, float, int]:
    """The mean, the sum of squared deviations, the minimum, the maximum and the zeros.

    The difference and the copy share the loop, so that memory is busy during the arithmetic.
    """
    # Sums about a value of the block lose nothing to cancellation.
    first = np.float64(block[0] if less is None else block[0] - less[0])
    total = squares = 0.0
    low, high, zeros = np.int32(_MAGNITUDE), np.int32(-_MAGNITUDE), np.int32(0)
    for i in range(len(block)):
        value = np.float32(block[i] if less is None else block[i] - less[i])
        if into is not None:
            into[i] = value
        offset = np.float64(value) - first
        total += offset
        squares += offset * offset
        key = _ordered(value.view(np.int32))
        low, high = min(low, key), max(high, key)
        zeros = np.int32(zeros + (value == 0))
    shift = total / len(block)
    least, most = (
        np.int32(_ordered(low)).view(np.float32),
        np.int32(_ordered(high)).view(np.float32),
    )
    return first + shift, squares - total * shift, float(least), float(most), int(zeros)


@_compiled
def _ordered(bits: np.int32) -> np.int32:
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
def _tally(bits: ndarray, tallies: ndarray, next_at: int) -> None:
    """Four tables in turn, so that a run of equal codes does not wait on one counter.

    Meanwhile the next block is fetched.
    """
    first, second, third, fourth = tallies[0], tallies[1], tallies[2], tallies[3]
    shift, one = np.uint32(SHIFT), np.uint32(1)
    for i in range(len(bits) // 4):
        _prefetch(next_at + 16 * i)
        first[bits[4 * i] >> shift] += one
        second[bits[4 * i + 1] >> shift] += one
        third[bits[4 * i + 2] >> shift] += one
        fourth[bits[4 * i + 3] >> shift] += one
    for i in range(len(bits) // 4 * 4, len(bits)):
        first[bits[i] >> shift] += one


# This one is compiled at once, so it must come after all that it calls.
@numba.cfunc("void(voidptr)", cache=True)
def take_jobs_in_c(numbers_at: c_void_p) -> None:
    """For threads that know nothing of Python. It gets four numbers, and then five addresses."""
    numbers: ndarray = numba.carray(numbers_at, 9, np.int64)
    jobs, tensors, codes, mode, jobs_at, taken_at, addresses_at, rows_at, counts_at = numbers
    take_jobs(
        numba.carray(_pointer(jobs_at), (jobs, 4), np.int64),
        numba.carray(_pointer(taken_at), 1, np.int64),
        numba.carray(_pointer(addresses_at), 2 * tensors, np.int64),
        mode,
        numba.carray(_pointer(rows_at), (jobs, len(NOTHING)), np.float64),
        numba.carray(_pointer(counts_at), (tensors, codes), np.int64),
    )
