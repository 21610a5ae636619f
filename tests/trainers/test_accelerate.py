"""`watch` on the objects that Accelerate has prepared."""

from functools import partial

import pytest
import torch
from torch import nn

from onmt_gradlog import open_run, watch
from tests.support.process import on_ranks

Accelerator = pytest.importorskip("accelerate").Accelerator


def train(is_watched, has_scaler):
    torch.manual_seed(0)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    if has_scaler:  # Accelerate makes one only for a GPU.
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        accelerator.native_amp, accelerator.state._mixed_precision = True, "fp16"
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.05))
    watcher = is_watched and watch(model, optimizer, max_grad_norm=0.1, log_all=True)
    norms = []
    for rows in torch.randn(9, 5, 4):
        with accelerator.accumulate(model):
            accelerator.backward(model(rows).square().mean())
            if accelerator.sync_gradients and not is_watched:
                norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.1).item())
            optimizer.step()
            optimizer.zero_grad()
    if watcher:
        watcher.close()
    return model.state_dict(), norms


@pytest.mark.parametrize("has_scaler", [False, True])
def test_only_the_real_steps_are_recorded_and_clipped(tmp_path, has_scaler):
    ((weights, _),), _ = on_ranks(partial(train, True, has_scaler), tmp_path)
    ((expected, norms),), _ = on_ranks(partial(train, False, has_scaler), tmp_path)
    torch.testing.assert_close(weights, expected, atol=0, rtol=0)
    steps = open_run(tmp_path / "gradlog").steps()
    assert steps["step"].tolist() == [1, 2, 3]
    assert steps["grad_norm"].tolist() == pytest.approx(norms, rel=1e-5)
