"""`trace` and `score` on the checkpoints that Eole writes, and on a machine with its kernels."""

import pytest
import torch
from safetensors.torch import save_file

from onmt_gradlog import GradlogError, score, trace


@pytest.mark.parametrize("frozen", ["encoder", "decoder"])
def test_frozen_weights_are_missed_by_name_and_the_cure_works(project, frozen):
    project.stock(name="base")
    resume = {"train_from": "base", "reset_optim": "all", f"freeze_{frozen}": True}
    project.stock(name="model", **resume)
    flags = ["-model", project.path(), "-src", "probe.src", "-tgt", "probe.tgt", "-output", "out"]
    for command in ("score", "trace"):
        result = project.command(command, *flags, expect=2)
        assert result.lines("has no weights for")
        assert result.lines("model.01.safetensors")
        assert not (project / "out").exists()

    base, tuned = project.weights("base"), project.weights()
    absent = {name: weight for name, weight in base.items() if name not in tuned}
    save_file(absent, project.path() / "model.01.safetensors")
    mended = score(project.path(), *project.lines("probe"))
    save_file(base | tuned, project.path("base") / "model.00.safetensors")
    assert mended.equals(score(project.path("base"), *project.lines("probe")))


def test_a_lora_checkpoint_is_refused(project):
    keys = project.MODELS["transformer"]
    project.stock(name="base", **keys)
    project.stock(
        name="model", train_from="base", reset_optim="all", lora_layers=["linear_query"], **keys
    )
    with pytest.raises(GradlogError, match=r"has no weights for .* merge them"):
        score(project.path(), *project.lines("probe"))


def test_shared_weights_are_not_missed(project):
    model = project.MODELS["transformer"]["model"]
    shared = {"share_embeddings": True, "share_decoder_embeddings": True}
    project.stock(name="model", model=model | shared, share_vocab=True)
    assert score(project.path(), *project.lines("probe"))["loss"].notna().all()


def test_kernels_without_autograd_are_left_out_of_our_passes(project, monkeypatch):
    from eole.modules import rmsnorm, rope

    embeddings = {"word_vec_size": 16, "position_encoding_type": "Rotary"}
    model = project.MODELS["transformer"]["model"] | {"layer_norm": "rms", "embeddings": embeddings}
    model["rope_config"] = {"rotary_theta": 5000}  # Eole cannot load the default.
    project.stock(name="model", model=model)
    expected = trace(project.path(), *project.lines("probe")).gradients

    def rms_norm(out, values, weight, eps, gemma=False):  # As the compiled one, off the graph.
        with torch.no_grad():
            out.copy_(values * (values.square().mean(-1, keepdim=True) + eps).rsqrt() * weight)

    monkeypatch.setattr(rmsnorm, "rms_norm", rms_norm)
    for module in (rmsnorm, rope):
        monkeypatch.setattr(module, "_CPP_OPS_AVAILABLE", True)
    found = trace(project.path(), *project.lines("probe")).gradients
    assert found.keys() == {name for name in project.weights() if "layer_scalar" not in name}
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
