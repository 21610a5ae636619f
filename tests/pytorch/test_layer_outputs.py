"""The kind `activation` under `watch`."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

from onmt_gradlog import open_run, watch
from tests.support import slow
from tests.support.far_device import DEVICE, far_device


@pytest.mark.parametrize("is_far", [False, True])
def test_each_layers_output_is_measured_without_its_padding(tmp_path, is_far):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
    rows, lengths = torch.randn(3, 5, 4), [5, 2, 3]
    rows[1, 2:] = 100
    real = torch.cat([row[:length] for row, length in zip(rows, lengths, strict=True)])
    expected = {
        name: pytest.approx({"rms": out.square().mean().sqrt().item(), "max": out.max().item()})
        for name, out in (("0", model[0](real)), ("2", model(real)))
    }
    with far_device() if is_far else nullcontext():
        device = DEVICE if is_far else "cpu"
        optimizer = torch.optim.SGD(model.to(device).parameters(), 0.1)
        with watch(model, optimizer, log_hidden_states=True, gradlog_dir=tmp_path) as watcher:
            watcher.log_batch(lengths=lengths)
            model(rows.to(device)).sum().backward()
            optimizer.step()
    assert slow.by_name(open_run(tmp_path).scalars("activation")) == expected


def test_an_lstm_with_a_projection_gives_h_and_dh(tmp_path):
    torch.manual_seed(0)
    model, rows = nn.LSTM(4, 5, proj_size=3), torch.randn(4, 1, 4)
    state, outputs = None, []
    for row in rows.split(1):  # One token at a time, so that each `h` gets its whole gradient.
        _, state = model(row, state)
        state[0].retain_grad()
        outputs.append(state[0])
    torch.cat(outputs).square().sum().backward()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(model, optimizer, log_hidden_states=True, gradlog_dir=tmp_path):
        model(rows)[0].square().sum().backward()
        optimizer.step()
    states = open_run(tmp_path).sentences(1)[0].states
    torch.testing.assert_close(states["model.l0.h"], torch.cat(outputs)[:, 0].detach())
    torch.testing.assert_close(states["model.l0.dh"], torch.cat([h.grad for h in outputs])[:, 0])
