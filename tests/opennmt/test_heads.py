"""The single heads of a Transformer's attention."""

import pytest
import torch

from onmt_gradlog import trace
from tests.support.plain_model import Plain
from tests.support.project import TRANSFORMER
from tests.support.workspace import EVERY_STEP, PROBES, sentence_pairs

SOURCES, TARGETS = map(list, zip(*sentence_pairs(4, seed=5), strict=True))


POSITIONS = {
    "absolute": {},
    "relative": {"max_relative_positions": 3},
    "rotary": {"max_relative_positions": -1},
}


@pytest.mark.parametrize("positions", POSITIONS)
def test_the_heads_rebuild_each_attention_layers_output(project, positions):
    project.stock(
        name="model",
        **TRANSFORMER | {"position_encoding": not POSITIONS[positions]},
        **POSITIONS[positions],
    )
    states = trace(project.path(), SOURCES, TARGETS, heads=True).sentences[1].states
    plain, calls = Plain(project), {}
    for layer in (0, 1):
        encoder, decoder = (
            plain.model.encoder.transformer[layer],
            plain.model.decoder.transformer_layers[layer],
        )
        modules = {
            "encoder.l%d.self": encoder.self_attn,
            "decoder.l%d.self": decoder.self_attn,
            "decoder.l%d.cross": decoder.context_attn,
        }
        for name, module in modules.items():
            module.register_forward_hook(
                lambda *call, name=name % layer: calls.update({name: call})
            )
    plain.forward(SOURCES[1], TARGETS[1])

    assert sum(".head" in name for name in states) == 2 * len(calls) == 12
    for name, (module, args, (output, _)) in calls.items():
        heads = torch.stack([states[f"{name}_attention.head{number}"] for number in (0, 1)])
        torch.testing.assert_close(heads.sum(dim=2), torch.ones(heads.shape[:2]))
        assert heads.triu(1).any() != (name.startswith("decoder") and name.endswith("self"))
        context = heads @ module.linear_values(args[1][0]).unflatten(1, (2, 8)).transpose(0, 1)
        if module.relative_positions_embeddings is not None:
            distances = (
                torch.arange(heads.shape[2]) - torch.arange(heads.shape[1])[:, None]
            ).clamp(-3, 3)
            context += torch.einsum(
                "hqk,qkd->hqd", heads, module.relative_positions_embeddings(distances + 3)
            )
        rebuilt = module.final_linear(context.transpose(0, 1).flatten(1))
        torch.testing.assert_close(rebuilt, output[0], atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(heads.mean(dim=0), states["attention"])


@pytest.mark.core
def test_heads_in_training_come_only_when_asked_for(project):
    project.train(name="without", **EVERY_STEP, **TRANSFORMER)
    project.train(**EVERY_STEP, **PROBES, **TRANSFORMER, gradlog_heads=True)
    assert not any("head" in name for name in project.run("without").sentences(2)[0].states)
    for sentence in (project.run().sentences(2, source)[1] for source in ("batch", "probe")):
        heads = torch.stack(
            [sentence.states[f"decoder.l1.cross_attention.head{n}"] for n in (0, 1)]
        )
        torch.testing.assert_close(heads.mean(dim=0), sentence.states["attention"])
        assert sentence.states["encoder.l0.self_attention.head1"].shape == (len(sentence.src),) * 2
