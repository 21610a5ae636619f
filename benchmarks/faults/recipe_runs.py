"""Trains one set-up of OpenNMT-py or Eole."""

import sys
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml

from onmt_gradlog import NonFiniteGradient
from onmt_gradlog.cli import train as commands

from .corpus_faults import Pairs
from .programs.job import RUN_FOLDER
from .recipes import EOLE, Case

VALIDATION_LINES = 300
_MOST_WORDS = 8000  # More would make the cases with real sentences slow.
_SIZE, _SEED = 60, 6


def write_config(case: Case, corpora: Mapping[str, Pairs]) -> str:
    """Writes the case's files into the present folder, and returns the name of its config."""
    config = _data(case, corpora["sentences" if case.needs_sentences else "words"])
    config |= {"seed": _SEED, "hidden_size": _SIZE, "word_vec_size": _SIZE, "num_workers": 0}
    config |= {"transformer_ff": 2 * _SIZE, "batch_size": 32, "bucket_size": 2048}
    config |= {"train_steps": 500, "valid_steps": 50, "log_all": True, "gradlog_dir": RUN_FOLDER}
    config["gradlog_every"] = 5
    if case.pretraining:
        train(case, _written(case, config | {**case.pretraining, "gradlog_dir": "pretraining"}))
        config["train_from"] = "model_step_500.pt"
    if case.fork:
        _change_opennmt(case.fork)
    return _written(case, config | dict(case.keys))


def _data(case: Case, pairs: Pairs) -> dict[str, Any]:
    """The vocabulary and the validation set come from the corpus as it was given."""
    for side, lines in zip(("src", "tgt"), zip(*pairs, strict=True), strict=True):
        counts = Counter(word for line in lines for word in line.split()).most_common(_MOST_WORDS)
        Path(f"vocab.{side}").write_text("".join(f"{w}\t{n}\n" for w, n in counts), "utf-8")
    training, half = pairs[:-VALIDATION_LINES], len(pairs) // 2
    corpora = {"corpus": case.corpus(training), "valid": pairs[-VALIDATION_LINES:]}
    if case.second_corpus:
        corpora |= {"corpus": training[:half], "second": case.second_corpus(training[half:])}
    data: dict[str, dict[str, str]] = {name: {} for name in corpora}
    for name, corpus in corpora.items():
        for side, lines in zip(("src", "tgt"), zip(*corpus, strict=True), strict=True):
            if side == "src" or "model_task" not in case.keys:
                Path(f"{name}.{side}").write_text("\n".join(lines) + "\n", "utf-8")
                data[name][f"path_{side}"] = f"{name}.{side}"
    return {"data": data, "src_vocab": "vocab.src", "tgt_vocab": "vocab.tgt"}


def _written(case: Case, config: dict[str, Any]) -> str:
    Path("config.yaml").write_text(
        yaml.safe_dump(_for_eole(config) if case.trainer == EOLE else config)
    )
    return "config.yaml"


def train(case: Case, config: str) -> None:
    sys.argv[1:] = ["-config", config]
    try:
        commands.main_for_eole() if case.trainer == EOLE else commands.main()
    except SystemExit as stop:
        if stop.code not in (0, NonFiniteGradient.exit_code):
            raise


def _for_eole(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Eole has nearly OpenNMT's options, but in sections."""
    from eole.config.training import TrainingConfig

    model = {name: keys[name] for name in ("layers", "hidden_size")}
    model["embeddings"] = embeddings = {"word_vec_size": keys["word_vec_size"]}
    training = {name: keys[name] for name in TrainingConfig.model_fields if name in keys}
    training["dropout"] = [training.get("dropout", 0.3)]
    training["accum_count"] = [training.get("accum_count", 1)]
    if keys["encoder_type"] == "transformer":
        model |= {"architecture": "transformer", "heads": keys["heads"]}
        model["transformer_ff"] = keys["transformer_ff"]
        kind = "SinusoidalInterleaved" if keys["position_encoding"] else None
        embeddings["position_encoding_type"] = kind
        training["param_init_method"] = "xavier_uniform"
    else:
        model |= {"architecture": "rnn", "encoder": {"encoder_type": "brnn"}}
    top = ("data", "src_vocab", "tgt_vocab", "seed", "log_all", "gradlog_dir", "gradlog_every")
    return {name: keys[name] for name in top} | {"model": model, "training": training}


def _change_opennmt(fork: str) -> None:
    """Makes a mistake that a fork might make."""
    import torch
    from onmt.decoders.transformer import TransformerDecoderLayerBase
    from onmt.encoders.rnn_encoder import RNNEncoder
    from onmt.trainer import Trainer
    from onmt.utils.optimizers import Optimizer
    from torch.utils._pytree import tree_map_only

    encode, validate = RNNEncoder.forward, Trainer.validate

    def encode_and_detach(*args: Any) -> Any:
        return tree_map_only(torch.Tensor, torch.Tensor.detach, encode(*args))

    def validate_and_stay(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        statistics = validate(trainer, *args, **kwargs)
        trainer.model.eval()
        return statistics

    changes: dict[str, tuple[type, str, Callable[..., Any]]] = {
        "no_mask": (TransformerDecoderLayerBase, "_compute_dec_mask", lambda _, pad, future: pad),
        "detached_encoder": (RNNEncoder, "forward", encode_and_detach),
        "no_zero_grad": (Optimizer, "zero_grad", lambda *args, **kwargs: None),
        "stays_in_eval_mode": (Trainer, "validate", validate_and_stay),
    }
    setattr(*changes[fork])
