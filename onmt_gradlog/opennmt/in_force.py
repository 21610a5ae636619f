"""The options that are really in force. On a resume, many of them are the checkpoint's."""

import functools
from argparse import Namespace
from importlib import import_module
from typing import Any

import torch

from ..datatypes.trainers import TrainerInfo
from ..nmt.option_names import with_option_names
from . import loading, release
from .keys import CORPUS_KEYS

FRAMEWORK = "OpenNMT-py"
_VERSIONS = {FRAMEWORK: release.NAME, "torch": str(torch.__version__)}
_OPTIMIZER_KEYS = (
    "optim",
    "learning_rate",
    "max_grad_norm",
    "adam_beta1",
    "adam_beta2",
    "adagrad_accumulator_init",
    "learning_rate_decay",
    "start_decay_steps",
    "decay_steps",
    "decay_method",
    "warmup_steps",
)


def as_given(command: str, opt: Namespace) -> TrainerInfo:
    return _described(command, _known(opt))


def of_trainer(trainer: Any, opt: Namespace) -> TrainerInfo:
    config = _known(opt)
    if getattr(opt, "train_from", None):
        model_opt = getattr(trainer.model_saver, "model_opt", opt)
        built = _keys("model_opts") | {"dropout", "attention_dropout"}
        config |= {key: v for key, v in _known(model_opt).items() if key in built}
        if opt.reset_optim in ("none", "states"):
            saved = loading.read(opt.train_from)["opt"] if model_opt is opt else model_opt
            config |= {key: getattr(saved, key) for key in _OPTIMIZER_KEYS if hasattr(saved, key)}
    return _described("train", config)


def _described(command: str, config: dict[str, object]) -> TrainerInfo:
    # OpenNMT builds these for `copy_attn`, `coverage_attn` and ggnn, and leaves them idle.
    idle = ["decoder.copy_attn.linear_out.*", "decoder.attn.linear_cover.*"]
    if config.get("encoder_type") == "ggnn":
        idle += ["encoder.in_*", "encoder.out_*", "encoder.embed.*"]
    return with_option_names(TrainerInfo(command, FRAMEWORK, _VERSIONS, config, never_used=idle))


def _known(opt: Namespace) -> dict[str, object]:
    """Only what OpenNMT's parser defines: a config may hold secrets under keys of its own."""
    # In 1.x, the training options do not include the model's.
    known = (_keys("train_opts") | _keys("model_opts")) - {"config", "save_config", "data"}
    config = {key: value for key, value in vars(opt).items() if key in known}
    if isinstance(getattr(opt, "data", None), str) and release.VERSION < (2,):
        config["data"] = opt.data  # The prefix of its shards.
    corpora = opt.data if isinstance(getattr(opt, "data", None), dict) else {}
    for name, corpus in corpora.items():
        config |= {f"data.{name}.{key}": corpus[key] for key in CORPUS_KEYS if corpus.get(key)}
    return config


@functools.cache
def _keys(group: str) -> set[str]:
    parser = import_module("onmt.utils.parse").ArgumentParser(add_help=False)
    getattr(import_module("onmt.opts"), group)(parser)
    return {action.dest for action in parser._actions}
