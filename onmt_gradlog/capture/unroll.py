"""Gates, cell states and total derivatives of one recurrent layer, recomputed off the graph.

Tensors are (batch, time, units), in the order in which the layer read them. With
a = W_ih x_t + b_ih and b = W_hh h_{t-1} + b_hh, each split by gate:

    LSTM   i, f, o = sigmoid(a + b)    g = tanh(a + b)
           c_t = f c_{t-1} + i g       h_t = o tanh(c_t)
    GRU    r, z = sigmoid(a + b)       n = tanh(a + r b)
           h_t = (1 - z) n + z h_{t-1}

The real pass gave every h_t, so all the gates come from two matrix products. Only c and the
derivatives need a loop over time:

    dh_t = (from outside the layer)_t + d(b_{t+1}) W_hh    [+ z_{t+1} dh_{t+1} in a GRU]
    dc_t = dh_t o_t (1 - tanh(c_t)^2) + f_{t+1} dc_{t+1}
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear


@dataclass
class LayerPass:
    """What the real pass showed of one direction of one layer."""

    weights: list[Tensor]  # W_ih and W_hh, then b_ih and b_hh if there are biases.
    inputs: Tensor
    h: Tensor
    initial: list[Tensor]  # h_0, and c_0 for an LSTM; each (batch, units).
    # The gradients that reach h_t and c_t from outside the layer; zero beyond a sentence's end.
    dh: Tensor | None = None
    dc: Tensor | None = None
    # Where each token is its own call, autograd has already added the recurrent path to `dh`.
    dh_is_total: bool = False


def unroll(layer: LayerPass) -> dict[str, Tensor]:
    """Every signal of the layer by name; `dh` and `dc` only if a gradient reached it."""
    w_ih, w_hh, *biases = (weight.detach().to(layer.h.dtype) for weight in layer.weights)
    previous = _shifted(layer.h, layer.initial[0])
    a = linear(layer.inputs, w_ih, *biases[:1])
    b = linear(previous, w_hh, *biases[1:])
    if len(layer.initial) == 2:
        return _lstm(layer, a + b, w_hh)
    return _gru(layer, a, b, previous, w_hh)


def _lstm(layer: LayerPass, preactivation: Tensor, w_hh: Tensor) -> dict[str, Tensor]:
    i, f, g, o = preactivation.chunk(4, dim=2)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    c, last = i * g, layer.initial[1]
    for c_t, f_t in zip(c.unbind(1), f.unbind(1), strict=True):
        last = c_t.addcmul_(f_t, last)
    signals = {"h": layer.h, "c": c, "gate_i": i, "gate_f": f, "gate_g": g, "gate_o": o}
    if layer.dh is None:
        return signals

    squashed = c.tanh()
    dc_per_dh = o * (1 - squashed**2)
    before = _shifted(c, layer.initial[1])
    db_per_dc = torch.cat([g * i * (1 - i), before * f * (1 - f), i * (1 - g**2)], dim=2)
    db_per_dh = squashed * o * (1 - o)
    dh = layer.dh.clone()
    dc = torch.zeros_like(dh) if layer.dc is None else layer.dc.clone()
    for t in reversed(range(dh.shape[1])):
        dh_t = dh[:, t]
        dc_t = dc[:, t].addcmul_(dh_t, dc_per_dh[:, t])
        if t:
            dc[:, t - 1].addcmul_(dc_t, f[:, t])
        if t and not layer.dh_is_total:
            db = torch.cat([dc_t.repeat(1, 3) * db_per_dc[:, t], dh_t * db_per_dh[:, t]], dim=1)
            dh[:, t - 1] += db @ w_hh
    return signals | {"dh": dh, "dc": dc}


def _gru(
    layer: LayerPass, a: Tensor, b: Tensor, previous: Tensor, w_hh: Tensor
) -> dict[str, Tensor]:
    (a_r, a_z, a_n), (b_r, b_z, b_n) = a.chunk(3, dim=2), b.chunk(3, dim=2)
    r, z = (a_r + b_r).sigmoid(), (a_z + b_z).sigmoid()
    n = (a_n + r * b_n).tanh()
    signals = {"h": layer.h, "gate_r": r, "gate_z": z, "gate_n": n}
    if layer.dh is None:
        return signals
    if layer.dh_is_total:
        return signals | {"dh": layer.dh}

    dn = (1 - z) * (1 - n**2)
    db_per_dh = torch.cat([dn * b_n * r * (1 - r), (previous - n) * z * (1 - z), dn * r], dim=2)
    dh = layer.dh.clone()
    for t in reversed(range(1, dh.shape[1])):
        dh_t = dh[:, t]
        dh[:, t - 1] += dh_t * z[:, t] + (dh_t.repeat(1, 3) * db_per_dh[:, t]) @ w_hh
    return signals | {"dh": dh}


def _shifted(sequence: Tensor, first: Tensor) -> Tensor:
    return torch.cat([first[:, None], sequence[:, :-1]], dim=1)
