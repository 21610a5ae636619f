"""Edits of a user's own, and the formulas of the built-in ones in NumPy."""

import numpy as np
import torch

TENSORS = {"log_gradients": True, "gradlog_tensor_every": 1, "max_grad_norm": 0}


MATRIX = np.random.default_rng(0).normal(size=(16, 16)) / 4


MATCH = ["encoder.rnn.weight_hh*", "generator.weight"]


NAMES = ["encoder.rnn.weight_hh_l0", "encoder.rnn.weight_hh_l1", "generator.weight"]


OWN_EDITS = """
import torch

def remember(grads, context):
    context.state["calls"] = context.state.get("calls", 0) + 1
    context.state.setdefault("half", torch.zeros(2, dtype=torch.bfloat16)).add_(1)
    seen = {"history": {**context.history}, "state": context.state, "params": [*context.params]}
    torch.save(seen, f"seen-{context.step}.pt")
    for name in grads:
        grads[name] = grads[name] * 0.5

def fail(grads, context, at):
    if context.step == at:
        raise KeyError("oops")

def spoil(grads, context):
    for grad in grads.values():
        grad.div_(0 if context.step == 2 else 1)

def functional(grads, context):
    return {name: grad * 2 for name, grad in grads.items()}
"""


REMEMBER = [{"use": "own.py:remember", "match": MATCH, "history": 3}]


def clip(g, limit):
    return g * min(1, limit / np.linalg.norm(g))


def autoclip(gs, percentile):
    norms = [np.linalg.norm(g) for g in gs]
    return clip(gs[-1], np.percentile(norms, percentile))


def grokfast(gs, alpha, gain):
    h = gs[0]
    for g in gs:
        h = alpha * h + (1 - alpha) * g
    return gs[-1] + gain * h


FORMULAS = [
    ("scale", {"factor": -0.5}, lambda gs: -0.5 * gs[-1]),
    ("clip_value", {"limit": 0.01}, lambda gs: np.clip(gs[-1], -0.01, 0.01)),
    ("clip_norm", {"max_norm": "1e-1"}, lambda gs: clip(gs[-1], 0.1)),
    ("clip_norm", {"max_norm": 1000}, lambda gs: gs[-1]),
    ("project", {"matrix": "m.npy"}, lambda gs: gs[-1] @ MATRIX.T),
    ("project", {"matrix": "m.safetensors"}, lambda gs: gs[-1] @ MATRIX.T),
    ("autoclip", {}, lambda gs: autoclip(gs, 10)),
    ("autoclip", {"percentile": 60}, lambda gs: autoclip(gs, 60)),
    ("grokfast", {}, lambda gs: grokfast(gs, 0.98, 2)),
    ("grokfast", {"alpha": 0.5, "gain": 1}, lambda gs: grokfast(gs, 0.5, 1)),
]


def assert_formula(run, formula):
    grads = []
    for step in range(1, 6):
        tensors = run.tensors(step)
        raw, applied = (
            np.vstack([tensors[f"{kind}/{name}"].double().numpy() for name in NAMES])
            for kind in ("grad", "applied_grad")
        )
        grads.append(raw)
        np.testing.assert_allclose(applied, formula(grads), rtol=1e-4, atol=1e-6)
        assert torch.equal(tensors["applied_grad/generator.bias"], tensors["grad/generator.bias"])
