"""Watching changes nothing: the weights equal stock's, bit for bit."""

import pytest

from tests.support.plant import on_trainer, real_bf16, real_half_precision
from tests.support.project import MODELS, TRANSFORMER, VERSION, models
from tests.support.workspace import EVERY_STEP, PROBES

EVERYTHING = {**EVERY_STEP, **PROBES, "gradlog_cosines": True, "gradlog_heads": True}


def check(project, **keys):
    result = project.train(**EVERYTHING, **keys)
    project.stock(**keys)
    project.assert_same_weights()
    assert result.lines("stopped recording") == []
    run = project.run()
    assert run.state_steps[:3] == run.tensor_steps[:3] == [1, 2, 3]
    assert len(run.sentences(3, "probe")) == 3


@pytest.mark.parametrize("model", models())
def test_every_model(project, model):
    check(project, valid_steps=2, **MODELS[model])


@pytest.mark.core
@pytest.mark.parametrize("model", ["lstm", "bigru-fused", "copy", "transformer"])
def test_under_autocast(project, model):
    """The plain install runs this too: its torch caches casts that were made under no_grad."""
    if VERSION < (1, 2) and model != "copy":
        pytest.skip("before 1.2.0, a loss scaler is refused")
    keys = {"accum_count": 2, "learning_rate": 0.1, **MODELS[model]}
    if VERSION < (3,):  # As model_dtype: fp16 does, since a loss in shards passes by the scaler.
        keys["max_generator_batches"] = 0
    # Copy attention's own loss overflows in fp16 at any scale.
    check(
        project, prepare=on_trainer(real_bf16 if model == "copy" else real_half_precision), **keys
    )


SETTINGS = {
    "accumulation": {"accum_count": 3, "optim": "adam", "learning_rate": 0.01},
    "adafactor": {"optim": "adafactor"},
    "adadelta": {"optim": "adadelta"},
    "sparse": {"optim": "sparseadam", "max_grad_norm": 0, "learning_rate": 0.01},
    "frozen-encoder": {"freeze_encoder": True, "freeze_word_vecs_enc": True},
    "frozen-decoder": {"freeze_decoder": True},
    "shared": {"share_vocab": True, "share_embeddings": True, "share_decoder_embeddings": True},
    "moving-average": {"average_decay": 0.01, "valid_steps": 1},
    "one-layer": {"layers": 1, "input_feed": 0},
    "dropout-schedule": {
        "dropout": [0.3, 0.1],
        "attention_dropout": [0.1, 0.1],
        "dropout_steps": [0, 1],
    },
    "reused-copy": {"copy_attn": True, "reuse_copy_attn": True},
    "bleu": {"valid_metrics": ["BLEU"], "valid_steps": 2},
    "checkpointing": {**TRANSFORMER, "use_ckpting": ["ffn", "mha"]},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_other_settings(project, name):
    check(project, **SETTINGS[name])


@pytest.mark.core
def test_truncated_decoder_gives_a_record_per_chunk(project):
    if VERSION >= (3, 1, 2):
        pytest.skip("stock crashes here; test_forks.py covers the mended release")
    keys = {"truncated_decoder": 4, "train_steps": 6, "save_checkpoint_steps": 1}
    project.train(**EVERYTHING, **keys, gradlog_sentences="all")
    project.stock(**keys)
    last = max(int(path.stem.rpartition("_")[2]) for path in project.folder.glob("stock_*.pt"))
    project.assert_same_weights(step=last)

    run, made = project.run(), project.checkpoint("stock", last)["optim"]["training_step"] - 1
    assert run.steps()["step"].tolist() == run.state_steps == list(range(1, made + 1))
    first, second = run.sentences(1)[0], run.sentences(2)[0]
    whole = [*dict(project.pairs)[" ".join(first.src)].split(), "</s>"]
    assert second.src == first.src
    assert (first.tgt, second.tgt) == (whole[:3], whole[4:7])  # Stock drops a token between.
    assert len(second.states["decoder.l0.h"]) == len(second.tgt)


@pytest.mark.core
def test_the_checkpoint_holds_nothing_of_ours(project):
    project.train(**EVERYTHING, gradlog_edits=[{"use": "grokfast", "history": 2}])
    project.stock()
    ours, theirs = project.checkpoint(), project.checkpoint("stock")
    assert ours.keys() == theirs.keys()
    assert vars(ours["opt"]).keys() == vars(theirs["opt"]).keys()
    assert b"gradlog" not in (project / "model_step_3.pt").read_bytes()


def test_with_no_switch_nothing_is_written(project):
    result = project.train(gradlog_every=1)
    project.stock()
    project.assert_same_weights()
    assert not (project / "model_gradlog").exists()
    assert len(result.lines("gradlog is off: to record this run, set log_all")) == 1
