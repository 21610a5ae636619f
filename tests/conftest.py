import os

# One thread, set before torch loads: a process that has used OpenMP's pool cannot fork safely.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest

pytest.register_assert_rewrite("tests.support")

import torch

from onmt_gradlog.measure.statistics import summarize
from tests.support.project import Project  # noqa: E402

summarize([torch.ones(1)])


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
