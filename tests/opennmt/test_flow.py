"""Gradient flow by lag, against autograd through a slow unrolling."""

import numpy as np
import pytest

from onmt_gradlog import trace
from onmt_gradlog.opennmt.installed import GENERATION
from tests.support import slow
from tests.support.plain_model import Plain
from tests.support.project import MODELS, models
from tests.support.workspace import sentence_pairs

SOURCES, TARGETS = map(list, zip(*sentence_pairs(9, seed=5), strict=True))


@pytest.mark.parametrize("model", models("bilstm-bridge", "lstm-fused", "bigru-fused"))
def test_flow_by_lag_equals_autograd_sentence_by_sentence(project, model):
    project.stock(name="model", **MODELS[model])
    plain, norms = Plain(project), {}
    unrolled = slow.Unrolled(plain.model)
    for source, target in zip(SOURCES, TARGETS, strict=True):
        unrolled.clear()
        batch, (output, _) = plain.forward(source, target)
        last = len(target.split()) - 1
        scores = plain.model.generator(GENERATION.batch_first(output)[0, last]).log_softmax(dim=-1)
        (
            -scores[GENERATION.batch_first(GENERATION.model_inputs(batch)[1])[0, last + 1, 0]]
        ).backward()
        for name, state in unrolled.states(0).items():
            side, layer, signal = name.split(".")
            for lag in range(last + 1) if side == "decoder" and signal in ("dh", "dc") else ():
                norms.setdefault((int(layer[1:]), signal, lag), []).append(state[last - lag].norm())

    flow = trace(project / "model_step_3.pt", SOURCES, TARGETS, flow=True).flow
    found = {(r.layer, r.signal, r.lag): (r.norm, r.sentences) for r in flow.itertuples()}
    assert found == {key: (pytest.approx(np.mean(v), rel=1e-3), len(v)) for key, v in norms.items()}


@pytest.mark.parametrize("model", models("bilstm-bridge", "bigru-fused"))
def test_the_encoders_flow_equals_autograd(project, model):
    project.stock(name="model", **MODELS[model])
    plain, norms = Plain(project), {}
    unrolled = slow.Unrolled(plain.model)
    for source, target in zip(SOURCES, TARGETS, strict=True):
        unrolled.clear()
        (-plain.log_probs(source, target)[-2]).backward()
        for name, state in unrolled.states(0).items():
            side, layer, signal = name.split(".")
            direction = "reverse" if "reverse" in layer else "forward"
            if side == "encoder" and signal in ("dh", "dc"):
                for lag, row in enumerate(state if direction == "reverse" else state.flip(0)):
                    norms.setdefault((int(layer[1]), direction, signal, lag), []).append(row.norm())
    flow = trace(project.path(), SOURCES, TARGETS, flow=True).encoder_flow
    found = {tuple(row[:4]): tuple(row[4:]) for row in flow.itertuples(index=False)}
    assert found == {key: (pytest.approx(np.mean(v), rel=1e-3), len(v)) for key, v in norms.items()}
