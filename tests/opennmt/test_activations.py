"""The kinds `activation` and `probe_loss`, and `distance`, against one sentence at a time."""

import math
from collections import defaultdict

import pytest
import torch

from onmt_gradlog import open_run, plot
from tests.support import slow
from tests.support.plain_model import Plain
from tests.support.plant import on_far_device
from tests.support.project import MODELS, TRANSFORMER
from tests.support.workspace import PROBES, SWITCHES

NO_DROPOUT = {"dropout": 0.0, "attention_dropout": 0.0, "save_checkpoint_steps": 1}


def slow_activations(plain, pairs):
    """Each sentence runs alone, so there is no padding to leave out."""
    entropies, logits, active, log_zs = defaultdict(list), defaultdict(list), defaultdict(list), []

    def read_attention(name, module, args, output):
        keys, queries = module.linear_keys(args[0])[0], module.linear_query(args[2])[0]
        for head in range(module.head_count):
            units = slice(head * module.dim_per_head, (head + 1) * module.dim_per_head)
            for place, query in enumerate(queries[:, units]):
                is_causal = name.startswith("decoder") and "self" in name
                seen = keys[: place + 1 if is_causal else None, units]
                scores = seen @ query / math.sqrt(len(query))
                entropies[name].append(-(scores.softmax(0) * scores.log_softmax(0)).sum().item())
                logits[name].append(scores.max().item())

    for side, blocks in (
        ("encoder", plain.model.encoder.transformer),
        ("decoder", plain.model.decoder.transformer_layers),
    ):
        for number, block in enumerate(blocks):
            layer = f"{side}.l{number}"
            for part, signal in (
                ("self_attn", "self_attention"),
                ("context_attn", "cross_attention"),
            ):
                if hasattr(block, part):
                    getattr(block, part).register_forward_hook(
                        lambda *call, name=f"{layer}.{signal}": read_attention(name, *call)
                    )
            block.feed_forward.w_1.register_forward_hook(
                lambda *call, name=f"{layer}.feed_forward": active[name].append(call[2][0] > 0)
            )
    for pair in pairs:
        log_zs += plain.model.generator(plain.forward(*pair)[1][0])[0].logsumexp(dim=1).tolist()
    found = {"generator": {"log_z": sum(log_zs) / len(log_zs)}}
    for name, values in entropies.items():
        found[name] = {"entropy": sum(values) / len(values), "max_logit": max(logits[name])}
    for name, rows in active.items():
        found[name] = {"dead_fraction": 1 - torch.cat(rows).any(dim=0).float().mean().item()}
    return found


@pytest.mark.parametrize("prepare", [None, on_far_device], ids=["cpu", "far"])
def test_activations_equal_a_slow_computation_without_padding(project, prepare):
    keys = {**TRANSFORMER, **NO_DROPOUT, "param_init": 0.8, "batch_size": 2, "accum_count": 2}
    keys |= {"bucket_size": 4, "self_attn_type": "scaled-dot"}
    project.train(log_hidden_states=True, gradlog_state_every=1, prepare=prepare, **keys)
    run = project.run()
    pairs = [project.pairs[line - 1] for line in run.batch(3)["line"]]
    assert len({len(source) for source, _ in pairs[:2]}) > 1 or len(set(map(len, pairs))) == 1
    expected = slow_activations(Plain(project, step=2), pairs)
    found = slow.by_name(run.scalars("activation").query("step == 3"))
    assert found == {name: pytest.approx(stats, rel=1e-3) for name, stats in expected.items()}
    assert any(stats.get("dead_fraction") for stats in found.values())


def test_the_probes_give_a_loss_curve(project):
    project.train(**SWITCHES, **PROBES, **NO_DROPOUT, gradlog_state_every=1)
    curve = project.run().scalars("probe_loss")["value"].tolist()
    for step in (2, 3):
        plain = Plain(project, step - 1)
        pairs = zip(*project.lines("probe"), strict=True)
        log_probs = torch.cat([plain.log_probs(*pair) for pair in pairs])
        assert curve[step - 1] == pytest.approx(-log_probs.mean().item(), rel=1e-5)
    assert plot(project.run(), "probe_loss").data[0].y == pytest.approx(curve)


def test_a_trace_gives_each_checkpoints_distance_from_the_first(project):
    project.stock(name="model", save_checkpoint_steps=1)
    models = [project.path(step=step) for step in (1, 2, 3)]
    project.command(
        "trace", "-model", *models, *["-src", "probe.src", "-tgt", "probe.tgt", "-output", "t"]
    )
    run, first, last = open_run(project / "t"), project.weights(step=1), project.weights(step=3)

    def distance(prefix):
        names = [name for name in first if name.startswith(prefix)]
        change = torch.cat([(last[name] - first[name]).flatten() for name in names])
        return (change.norm() / torch.cat([first[name].flatten() for name in names]).norm()).item()

    for level, name, prefix in (
        ("parameter", "generator.bias", "generator.bias"),
        ("layer", "decoder.attention", "decoder.attn."),
        ("group", "model", ""),
    ):
        found = run.scalars("weight", name, "distance", level)["value"].tolist()
        assert (found[0], found[2]) == (0, pytest.approx(distance(prefix), rel=1e-5))
    rows = project.command("show", "t").log.split("Checkpoints\n")[1].splitlines()[1:4]
    assert [row.split()[0] for row in rows] == ["1", "2", "3"]
    assert rows[2].split()[1:] == [f"{run.steps()['loss'][2]:.4g}", f"{distance(''):.4g}"]


@pytest.mark.parametrize("model", ["mean", "cnn", "bilstm-bridge"])
def test_models_that_are_sound_pass_the_checks_of_their_wiring(project, model):
    result = project.train(log_gradients=True, train_steps=2, **MODELS[model])
    assert project.run().findings() == [] and not result.lines("cannot check")


def test_the_copy_attention_of_release_3_is_seen_to_mix_its_rows(project):
    project.train(log_gradients=True, train_steps=2, **MODELS["copy"])
    finding = project.run().findings()[0]
    assert finding.rule == "rows_mixed" and "CopyGenerator" in finding.message
