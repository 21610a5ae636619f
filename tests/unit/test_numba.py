"""The fast kernel is optional: whatever goes wrong with Numba, training goes on."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

TRAINING = """
import torch, onmt_gradlog
model = torch.nn.Linear(2500, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
with onmt_gradlog.watch(model, optimizer, log_gradients=True, log_updates=True):
    for _ in range(5):
        optimizer.zero_grad()
        model(torch.full((2500,), 2.0)).backward()
        optimizer.step()
norms = onmt_gradlog.open_run("gradlog").scalars("grad", "model", "norm")["value"]
assert norms.tolist() == [100] * 5
"""
FULL_CACHE = """
import numba.core.caching
def refuse(*args):
    raise OSError(122, "Disk quota exceeded")
numba.core.caching.IndexDataCacheFile.save = refuse
"""


def python(script, folder, **variables):
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [line for line in done.stderr.splitlines() if "gradlog" in line]


def test_without_numba_the_torch_kernel_serves_in_silence(tmp_path):
    assert python('import sys; sys.modules["numba"] = None' + TRAINING, tmp_path) == []


def test_a_switched_off_compiler_costs_one_warning(tmp_path):
    (warning,) = python(TRAINING, tmp_path, NUMBA_DISABLE_JIT="1")
    assert "cannot use Numba" in warning


def test_a_cache_that_cannot_be_written_costs_one_warning(tmp_path):
    (warning,) = python(FULL_CACHE + TRAINING, tmp_path, NUMBA_CACHE_DIR=str(tmp_path / "cache"))
    assert "Disk quota exceeded" in warning


@pytest.mark.parametrize(("size", "tensors"), [(300, 300), (600_000, 2)], ids=["alone", "threads"])
def test_ctrl_c_arrives_wherever_it_lands(tmp_path, size, tensors):
    script = f"""
import signal, torch
from onmt_gradlog.measure.statistics import summarize
torch.set_num_threads(2)
values = [torch.randn({size}) for _ in range({tensors})]
summarize(values, bins=True)
signal.signal(signal.SIGALRM, signal.default_int_handler)
for attempt in range(300):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.002 + attempt * 1e-5)
        for _ in range(100_000):
            summarize(values, bins=True)
        raise AssertionError("the interrupt was lost")
    except KeyboardInterrupt:
        pass
"""
    python(script, tmp_path)
