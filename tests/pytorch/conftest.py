import pytest
import torch
from torch import nn

from tests.support.loop import Loop


@pytest.fixture
def options(tmp_path):
    return {"gradlog_dir": tmp_path / "run", "log_gradients": True, "log_updates": True}


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))


@pytest.fixture
def loop(tmp_path):
    return Loop(tmp_path)
