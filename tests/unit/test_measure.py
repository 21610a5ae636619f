"""Statistics and histograms, against NumPy in float64."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from onmt_gradlog.measure.histogram import count_bins, to_histogram
from onmt_gradlog.measure.statistics import dots, norms, summarize
from tests.support import slow

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def check(tensor):
    summary, norm = summarize({"x": tensor})["x"], norms({"x": tensor})["x"]
    slow.assert_statistics(summary.stats(), tensor)
    assert norm == (pytest.approx(summary.norm, rel=1e-6, abs=0), summary.nonfinite)
    slow.assert_histogram(to_histogram(count_bins({"x": tensor})["x"], summary), tensor)


@seeded
@given(arrays("float32", st.integers(1, 40), elements=st.floats(width=32)))
def test_any_floats_at_all(values):
    check(torch.cat([torch.from_numpy(values), torch.zeros(1)]))


@seeded
@given(
    size=st.sampled_from([1, 7, 4096, 4097, 5120, 70_001]),
    scale=st.sampled_from([1e-42, 1e-30, 1e-20, 1e-15, 1e-6, 1, 1e19, 1e30]),
    offset=st.sampled_from([0, 1, 6, 1000]),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
)
def test_any_size_scale_and_offset(size, scale, offset, dtype):
    values = torch.randn(size, dtype=torch.float64, generator=torch.Generator().manual_seed(size))
    check(((values + offset) * scale).to(dtype))


@pytest.mark.core
def test_25_million_values():
    tensor = torch.rand(25_000_000, generator=torch.Generator().manual_seed(0)) - 0.3
    check(tensor)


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
    assert dots({"x": (sparse, dense)})["x"] == (sparse.to_dense() * dense).sum().item()


def test_rows_of_zeros_among_others():
    tensor = torch.zeros(3000, 500)
    tensor[[5, 1700, 2999]] = torch.randn(3, 500, generator=torch.Generator().manual_seed(0))
    tensor[40, 3], tensor[90, 7] = 1e-40, -0.0
    check(tensor)


@pytest.mark.parametrize("tensor", [torch.zeros(0), torch.tensor([math.nan, math.inf])])
def test_without_a_finite_value_only_the_count_remains(tensor):
    summary = summarize({"x": tensor})["x"]
    assert summary.stats() == {"nonfinite": len(tensor)}
    assert to_histogram(count_bins({"x": tensor})["x"], summary).counts.tolist() == []
