"""Both kernels' statistics and histograms, against NumPy in float64."""

import math
import os
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from onmt_gradlog.measure.histogram import histograms
from onmt_gradlog.measure.statistics import (
    copy_and_summarize,
    cpu_kernel,
    dots,
    norms,
    summarize,
    summarize_change,
)
from onmt_gradlog.measure.summaries import STATS
from onmt_gradlog.measure.values import buffers_like
from tests.support import slow
from tests.support.far_device import DEVICE, far_device

seeded = settings(max_examples=80, derandomize=True, deadline=None, database=None)


def each_histogram(summaries, factor=1):
    found = histograms(tuple(map(str, range(len(summaries.table)))), summaries)
    found = found if factor == 1 else found.scaled(factor)
    return [found.edges_and_counts(name) for name in found.names]


def assert_summaries(summaries, tensors):
    stats = dict(zip(STATS, summaries.stats(), strict=True))
    for index, (tensor, histogram) in enumerate(
        zip(tensors, each_histogram(summaries), strict=True)
    ):
        slow.assert_statistics({name: values[index] for name, values in stats.items()}, tensor)
        slow.assert_histogram(histogram, tensor)


def check(*tensors):
    """On the CPU with each kernel, and on another device."""
    assert cpu_kernel() is not None
    assert_summaries(summarize(tensors, bins=True), tensors)
    assert_summaries(summarize(tensors, bins=True, fused=False), tensors)
    expected = [slow.statistics(tensor) for tensor in tensors]
    is_dense = all(tensor.layout == torch.strided for tensor in tensors)
    with far_device() if is_dense else nullcontext():
        moved = [tensor.to(DEVICE) if is_dense else tensor for tensor in tensors]
        summaries, found = summarize(moved, bins=True), norms(moved)
    assert_summaries(summaries, tensors)
    assert found.values.tolist() == pytest.approx([e["norm"] for e in expected], rel=2e-6, abs=0)
    assert found.nonfinite.tolist() == [e["nonfinite"] for e in expected]


@seeded
@given(
    arrays("float32", st.integers(1, 40), elements=st.floats(width=32)), st.sampled_from([1, 70])
)
def test_any_floats_at_all(values, repeats):
    check(torch.cat([torch.from_numpy(values).repeat(repeats), torch.zeros(1)]))


@st.composite
def tensors(draw):
    size = draw(st.sampled_from([1, 7, 1023, 1024, 4096, 4097, 5120, 70_001]))
    scale = draw(st.sampled_from([1e-42, 1e-30, 1e-20, 1e-15, 1e-6, 1, 1e19, 1e30]))
    dtype = draw(st.sampled_from([torch.float32] * 3 + [torch.float64, torch.bfloat16, torch.half]))
    stride, offset = draw(st.sampled_from([1, 1, 3])), draw(st.sampled_from([0, 1, 6, 1000]))
    generator = torch.Generator().manual_seed(size)
    values = torch.randn(size * stride, dtype=torch.float64, generator=generator)
    values = ((values + offset) * (min(scale, 50) if dtype == torch.half else scale)).to(dtype)
    values[size // 2 + 1 :: draw(st.sampled_from([1, 500, 10**6]))] = draw(
        st.sampled_from([0, math.nan, -math.inf])
    )
    return values[::stride].to_sparse() if draw(st.integers(0, 9)) == 9 else values[::stride]


@seeded
@given(st.lists(tensors(), min_size=1, max_size=3))
def test_any_sizes_types_strides_and_scales_together(some):
    check(*some)


@pytest.mark.core
@pytest.mark.slow
def test_25_million_values():
    tensor = torch.rand(25_000_000, generator=torch.Generator().manual_seed(0)) - 0.3
    expected = slow.statistics(tensor)
    for summaries in (summarize([tensor], bins=True), summarize([tensor], bins=True, fused=False)):
        assert {k: v[0] for k, v in zip(STATS, summaries.stats(), strict=True)} == pytest.approx(
            expected, rel=1e-6
        )
    slow.assert_histogram(each_histogram(summaries)[0], tensor)


def test_torchs_threads_share_the_work_and_change_no_digit(workspace):
    generator = torch.Generator().manual_seed(0)
    some = [torch.randn(size, generator=generator) for size in (5, 4_300_000, 70, 90_000)]
    alone = summarize(some, bins=True)

    def as_a_loaders_worker():
        torch.set_num_threads(1)
        assert_summaries(summarize(some, bins=True), some)

    def measure():
        torch.set_num_threads(3)
        torch.ones(100_000).add_(1)
        threads = os.listdir("/proc/self/task")
        cpu_loops.take_jobs = lambda *_: None  # So this thread cannot make up for the others.
        shared = summarize(some, bins=True)
        assert np.array_equal(shared.table, alone.table) and np.array_equal(shared.bins, alone.bins)
        assert os.listdir("/proc/self/task") == threads

    def fork_after_measuring():
        torch.set_num_threads(3)
        summarize(some, bins=True)
        workspace.start(as_a_loaders_worker).wait()

    cpu_loops = pytest.importorskip("onmt_gradlog.measure.cpu_loops")
    if sys.platform == "linux":
        workspace.start(measure).wait()
    workspace.start(fork_after_measuring).wait()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("keep", [False, True])
def test_the_copy_and_the_change_join_the_pass(dtype, keep):
    generator = torch.Generator().manual_seed(0)
    before = [torch.randn(size, generator=generator).to(dtype) for size in (3, 2048, 5000)]
    after = [tensor + torch.randn(len(tensor), generator=generator).to(dtype) for tensor in before]
    copies, changes = (
        buffers_like(before),
        [a.float() - b for a, b in zip(after, before, strict=True)],
    )
    assert_summaries(copy_and_summarize(before, copies, bins=True), before)
    assert_summaries(summarize_change(after, copies, bins=True, keep=keep), changes)
    assert not keep or all(map(torch.equal, copies, changes))


@pytest.mark.parametrize("fused", [False, True])
def test_the_norms_of_parts_come_from_the_same_read(fused):
    generator = torch.Generator().manual_seed(0)
    shapes, parts = [(12, 5), (7,), (3000, 700)], [4, 0, 3]
    some = [torch.randn(shape, generator=generator) + 2 for shape in shapes]
    some[0][4, 1] = math.nan
    found = summarize(some, bins=True, fused=fused, parts=parts)
    assert_summaries(found, some)
    expected = [slow.statistics(part)["norm"] for part in (*some[0].chunk(4), *some[2].chunk(3))]
    assert found.part_norms.tolist() == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("factor", [0.5, 0.3, 1e-5])
def test_scaled_histograms_are_those_of_the_scaled_values(factor):
    on_edges = torch.tensor([-2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 1.125, 2.0])
    some = [on_edges, torch.randn(5000, generator=torch.Generator().manual_seed(0))]
    found = each_histogram(summarize(some, bins=True), factor)
    for tensor, histogram in zip(some, found, strict=True):
        slow.assert_histogram(histogram, tensor * factor)


def test_half_precision_is_measured_in_fp32():
    check(torch.full((5000,), 60_000, dtype=torch.float16) * torch.linspace(-1, 1, 5000).half())


def test_values_on_the_edges_of_bins():
    check(torch.tensor([-2.0, -1.0, -0.5, -0.0, 0.0, 0.5, 1.0, 1.125, 2.0]))


def test_sparse_with_repeated_rows_and_strided_tensors():
    sparse = torch.sparse_coo_tensor(
        [[1, 4, 1]], torch.arange(9.0).view(3, 3) - 2, (6, 3), check_invariants=True
    )
    check(sparse)
    check(torch.arange(12.0).view(3, 4).T)
    dense = torch.arange(18.0).view(6, 3)
    assert dots([sparse], [dense]).tolist() == [(sparse.to_dense() * dense).sum().item()]


def test_rows_of_zeros_among_others():
    tensor = torch.zeros(3000, 500)
    tensor[[5, 1700, 2999]] = torch.randn(3, 500, generator=torch.Generator().manual_seed(0))
    tensor[40, 3], tensor[90, 7] = 1e-40, -0.0
    check(tensor)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("tensor", [torch.zeros(0), torch.tensor([math.nan, math.inf])])
def test_without_a_finite_value_only_the_count_remains(tensor, fused):
    summaries = summarize([tensor], bins=True, fused=fused)
    stats = {
        name: values[0]
        for name, values in zip(STATS, summaries.stats(), strict=True)
        if values[0] == values[0]
    }
    assert stats == {"nonfinite": len(tensor)}
    assert each_histogram(summaries)[0][1].tolist() == []


def test_the_norm_alone_is_exact_across_threads_and_around_a_nan():
    values = torch.randn(3_000_001, generator=torch.Generator().manual_seed(0)) * 1e30 + 1e30
    values[[5, 2_000_000]] = torch.tensor([float("nan"), float("inf")])
    found = norms([values])
    assert found.nonfinite.tolist() == [2]
    assert found.values[0] == pytest.approx(
        values[values.isfinite()].double().norm().item(), rel=1e-10
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.half])
def test_norms_off_the_cpu_take_few_operations_whatever_the_type_and_the_size(dtype):
    if dtype != torch.float32 and torch.__version__ < "2.4":
        pytest.skip("an older torch widens each tensor in an operation of its own")
    generator = torch.Generator().manual_seed(0)
    some = [torch.randn(size, generator=generator).to(dtype) for size in [50] * 40 + [4_000_000]]
    with far_device() as device:
        moved = [tensor.to(DEVICE) for tensor in some]
        device.launches = device.waits = 0
        found = norms(moved)
    assert device.launches <= 3 and device.waits == 1
    assert found.values.tolist() == pytest.approx(
        [t.double().norm().item() for t in some], rel=1e-4
    )


def test_an_overflow_off_the_cpu_is_counted_there():
    overflowed = torch.full((100_000,), math.inf, dtype=torch.half)
    overflowed[:3], overflowed[3:50] = 2, math.nan
    with far_device() as device:
        found = norms([overflowed.to(DEVICE), torch.full((9,), math.nan).half().to(DEVICE)])
    assert found.nonfinite.tolist() == [99_997, 9]
    assert found.values.tolist() == pytest.approx([12**0.5, 0])
    assert device.values_to_host < 10
