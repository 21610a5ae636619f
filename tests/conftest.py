import os

# One thread, set before torch loads: a process that has used OpenMP's pool cannot fork safely.
os.environ["OMP_NUM_THREADS"] = "1"
# Nor can one that has met a GPU. The CUDA tests start new processes, and show it to those.
os.environ["GRADLOG_TEST_GPUS"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.workspace import Workspace  # noqa: E402


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


# Most tests that train with a framework are slow. These few files still cross the whole product.
QUICK_WITH_A_FRAMEWORK = {"test_unchanged", "test_nonfinite", "test_score", "test_fp16"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        needs_framework = item.path.parent.name not in ("unit", "pytorch", "report")
        if needs_framework and item.path.stem not in QUICK_WITH_A_FRAMEWORK:
            item.add_marker("slow")
