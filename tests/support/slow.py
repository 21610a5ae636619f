"""Slow, plain twins of what the package computes. They share no code with it."""

from collections import defaultdict

import numpy as np
import torch
from torch import nn
from torch.nn.functional import dropout
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence


def statistics(tensor):
    values = tensor.detach().to_dense().double().numpy().ravel()
    finite = values[np.isfinite(values)]
    return {
        "norm": np.sqrt((finite**2).sum()),
        "mean": finite.mean(),
        "std": finite.std(),
        "min": finite.min(),
        "max": finite.max(),
        "zero_fraction": (finite == 0).mean(),
        "nonfinite": len(values) - len(finite),
    }


def assert_statistics(found, tensor):
    expected = statistics(tensor)
    rms = expected["norm"] / np.sqrt(tensor.numel())
    for stat, value in expected.items():
        slack = 1e-6 * rms if stat == "mean" else 0
        assert abs(found[stat] - value) <= 1e-5 * abs(value) + slack, (stat, found[stat], value)


def assert_histogram(histogram, tensor):
    edges, counts = histogram[:2]
    values = tensor.detach().to_dense().double().numpy().ravel()
    values = values[np.isfinite(values)]
    np.testing.assert_allclose(edges[[0, -1]], [values.min(), values.max()], rtol=1e-6)
    inner = [-np.inf, *edges[1:-1], np.inf]
    assert counts.tolist() == np.histogram(values, inner)[0].tolist()


def by_name(scalars):
    """A `scalars()` frame of one step and kind, as {name: {stat: value}}."""
    found = defaultdict(dict)
    for name, stat, value in zip(scalars["name"], scalars["stat"], scalars["value"], strict=True):
        found[name][stat] = value
    return dict(found)


def cell(module, weights, x, state):
    """One step of one sentence, from the equations in torch's documentation."""
    w_ih, w_hh, b_ih, b_hh = weights if module.bias else [*weights[:2], 0, 0]
    from_x, from_h = w_ih @ x + b_ih, w_hh @ state["h"] + b_hh
    if isinstance(module, nn.RNN | nn.RNNCell):
        new = {"h": getattr(torch, module.nonlinearity)(from_x + from_h)}
    elif "c" in state:
        i, f, g, o = (from_x + from_h).chunk(4)
        i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
        c = f * state["c"] + i * g
        new = {"h": o * c.tanh(), "c": c, "gate_i": i, "gate_f": f, "gate_g": g, "gate_o": o}
    else:
        (x_r, x_z, x_n), (h_r, h_z, h_n) = from_x.chunk(3), from_h.chunk(3)
        r, z = (x_r + h_r).sigmoid(), (x_z + h_z).sigmoid()
        n = (x_n + r * h_n).tanh()
        new = {"h": (1 - z) * n + z * state["h"], "gate_r": r, "gate_z": z, "gate_n": n}
    for value in new.values():
        if value.requires_grad:
            value.retain_grad()
    return new


class Unrolled:
    """Makes a model's RNNs run cell by cell and sentence by sentence, under autograd."""

    def __init__(self, model, rnns=None):
        """`rnns` maps names to modules. The default is those of a translation model."""
        self.clear()
        sides = {
            side: getattr(getattr(model, side, None), "rnn", None)
            for side in ("encoder", "decoder")
        }
        for side, rnn in (rnns or sides).items():
            if isinstance(rnn, nn.RNNBase):
                rnn.forward = lambda *args, rnn=rnn, side=side: self._fused(rnn, side, *args)
            elif rnn is not None:
                for number, layer in enumerate(getattr(rnn, "layers", [rnn])):
                    name = f"{side}.l{number}"
                    layer.forward = lambda *args, m=layer, n=name: self._single(m, n, *args)

    def clear(self):
        self._steps = defaultdict(lambda: defaultdict(list))  # [sentence][layer]: a state per token

    def states(self, sentence):
        """Every signal of one sentence of the batch, with any padding that the layer read."""
        found = {}
        for layer, steps in self._steps[sentence].items():
            for signal in steps[0]:
                found[f"{layer}.{signal}"] = torch.stack([s[signal].detach() for s in steps])
                if signal in ("h", "c"):
                    grads = [s[signal].grad for s in steps]
                    zero = torch.zeros_like(steps[0]["h"])
                    found[f"{layer}.d{signal}"] = torch.stack(
                        [zero if g is None else g for g in grads]
                    )
        return found

    def _single(self, module, name, x, state=None):
        keys = ("h", "c") if isinstance(module, nn.LSTMCell) else ("h",)
        if state is None:
            zeros = x.new_zeros(len(x), module.hidden_size)
            state = (zeros, zeros) if len(keys) == 2 else zeros
        state = dict(zip(keys, state if len(keys) == 2 else [state], strict=True))
        weights = module.weight_ih, module.weight_hh, module.bias_ih, module.bias_hh
        new = [
            cell(module, weights, x[b], {k: v[b] for k, v in state.items()}) for b in range(len(x))
        ]
        for b, one in enumerate(new):
            self._steps[b][name].append(one)
        stacked = tuple(torch.stack([one[key] for one in new]) for key in keys)
        return stacked if len(keys) == 2 else stacked[0]

    def _fused(self, rnn, side, sequence, hx=None):
        keys = ("h", "c") if isinstance(rnn, nn.LSTM) else ("h",)
        packed = isinstance(sequence, PackedSequence)
        if packed:
            x, lengths = pad_packed_sequence(sequence)
        else:
            x = sequence.transpose(0, 1) if rnn.batch_first else sequence
            lengths = torch.full((x.shape[1],), len(x))
        directions = 1 + rnn.bidirectional
        zeros = x.new_zeros(rnn.num_layers * directions, x.shape[1], rnn.hidden_size)
        given = [zeros] * 2 if hx is None else hx if len(keys) == 2 else [hx]

        def repack(padded):
            order = sequence.sorted_indices
            order = torch.arange(len(lengths)) if order is None else order
            return sequence._replace(
                data=pack_padded_sequence(padded[:, order], lengths[order]).data
            )

        finals = []
        for layer in range(rnn.num_layers):
            if layer and packed:  # The mask is drawn over the packed rows.
                rows = repack(x)
                kept = dropout(rows.data, rnn.dropout, rnn.training)
                x = pad_packed_sequence(rows._replace(data=kept))[0]
            elif layer:
                x = dropout(x.contiguous(), rnn.dropout, rnn.training)
            halves = []
            for direction in range(directions):
                index, columns, last = layer * directions + direction, [], []
                for b, length in enumerate(lengths.tolist()):
                    state = {key: start[index, b] for key, start in zip(keys, given, strict=False)}
                    steps = {}
                    for t in reversed(range(length)) if direction else range(length):
                        state = steps[t] = cell(rnn, rnn.all_weights[index], x[t, b], state)
                    ordered = [steps[t] for t in range(length)]
                    self._steps[b][f"{side}.l{layer}" + "_reverse" * direction] += ordered
                    padding = [zeros[0, 0]] * (len(x) - length)
                    columns.append(torch.stack([s["h"] for s in ordered] + padding))
                    last.append(state)
                halves.append(torch.stack(columns, dim=1))
                finals.append({key: torch.stack([s[key] for s in last]) for key in keys})
            x = torch.cat(halves, dim=2)

        hidden = tuple(torch.stack([final[key] for final in finals]) for key in keys)
        output = repack(x) if packed else x.transpose(0, 1) if rnn.batch_first else x
        return output, hidden if len(keys) == 2 else hidden[0]


def assert_same_record(found, expected):
    """Two runs of one training, whose kernels may round differently."""
    close = {"atol": 1e-4, "rtol": 1e-3}
    tables = [run.scalars().query("stat != 'zero_fraction'") for run in (found, expected)]
    assert tables[0].drop(columns="value").equals(tables[1].drop(columns="value"))
    np.testing.assert_allclose(tables[0]["value"], tables[1]["value"], **close)
    assert found.state_steps == expected.state_steps != []
    for step in expected.state_steps:
        np.testing.assert_allclose(found.flow(step)["norm"], expected.flow(step)["norm"], **close)
        for source in ("batch", "probe"):
            for one, other in zip(
                found.sentences(step, source), expected.sentences(step, source), strict=True
            ):
                assert (one.src, one.tgt, one.origin) == (other.src, other.tgt, other.origin)
                torch.testing.assert_close(
                    [one.states, one.log_probs], [other.states, other.log_probs], **close
                )


def flat_gradient(loss, model):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    parts = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts]).double()


def shares(gradients):
    """Each gradient's part of their sum, under the same keys."""
    whole = sum(gradients.values())
    return {key: (one @ whole / (whole @ whole)).item() for key, one in gradients.items()}
