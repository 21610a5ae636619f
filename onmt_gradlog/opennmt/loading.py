"""Opening checkpoints. Beside torch's own classes, only OpenNMT's are allowed in."""

import copy
import os
import re
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from glob import escape, glob
from typing import Any

import torch
from onmt.utils.parse import ArgumentParser
from safetensors.torch import load_file
from torch import nn

from ..errors import UsageError
from ..util.messages import listed
from ..util.safe_loading import RefusedPickle, allow_classes, loading_safely
from . import release
from .adapter import OpenNMTAdapter, other_input
from .installed import GENERATION


@contextmanager
def loading_opennmt_files() -> Iterator[None]:
    allow_classes(GENERATION.checkpoint_classes())
    with loading_safely():
        yield


def read(path: str, load: Callable[[str], Any] = GENERATION.read_checkpoint) -> dict[str, Any]:
    """OpenNMT's own reading of the file, with a message in place of each way it can fail."""
    try:
        with loading_opennmt_files():
            checkpoint = load(path)
        if not isinstance(checkpoint["opt"], Namespace) or "vocab" not in checkpoint:
            raise TypeError("it has no options or no vocabulary")
    except Exception as error:
        # Torch also raises an OSError, without a file name, when it seeks in a file that was cut.
        if isinstance(error, OSError) and error.filename:
            raise UsageError(f"cannot read the checkpoint {path}: {error.strerror}") from error
        if isinstance(error, RefusedPickle):
            raise UsageError(
                f"{path} holds a {error}, which checkpoints of OpenNMT-py {release.NAME} do "
                "not, so it was not opened. Use the release that wrote it"
            ) from error
        raise UsageError(
            f"{path} is not a checkpoint of OpenNMT-py {release.NAME}, or is damaged "
            f"({type(error).__name__})"
        ) from error
    return checkpoint


def load_model(path: str, device: torch.device) -> tuple[OpenNMTAdapter, int, Namespace]:
    """The model in fp32 with every parameter trainable, and its step and its options."""
    checkpoint = read(path)
    opt = ArgumentParser.ckpt_model_opts(checkpoint["opt"])
    if kind := other_input(opt):
        raise UsageError(f"{path} reads {kind} input; only a model of text can be traced or scored")
    ArgumentParser.update_model_opts(opt)
    trained_with = copy.copy(opt)
    vars(opt).update(gpu_ranks=[], gpu=-1, world_size=1, parallel_mode="data_parallel")
    vars(opt).update(update_vocab=False, lm_prior_model=None, use_ckpting=[], optim="sgd")
    vars(opt).update(pre_word_vecs_enc=None, pre_word_vecs_dec=None)
    if getattr(opt, "self_attn_type", None) == "scaled-dot-flash":  # It drops out in eval mode.
        opt.self_attn_type = "scaled-dot"

    with torch.random.fork_rng(devices=[]):  # Building a model draws its initial weights.
        try:
            vocabs = GENERATION.checkpoint_vocabularies(checkpoint)
            model = GENERATION.empty_model(opt, vocabs)
            # Not OpenNMT's override, which cannot load a copy generator in its last releases.
            result = nn.Module.load_state_dict(model, _weights(path, checkpoint), strict=False)
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise UsageError(
                f"OpenNMT-py {release.NAME} cannot build the model in {path}; use the release "
                f"that wrote it ({type(error).__name__}: {error})"
            ) from error
    names = dict(model.named_parameters())
    if missing := [name for name in result.missing_keys if name in names]:
        raise UsageError(
            f"{path} has no weights for {listed(missing, 3)}. Use the release that wrote it, "
            "and merge LoRA weights into their base model first"
        )
    loss = GENERATION.training_loss(opt, model, vocabs)
    model.float().to(device).requires_grad_()
    return (
        OpenNMTAdapter(model, loss.to(device), vocabs, opt),
        _step(path, checkpoint),
        trained_with,
    )


def _weights(path: str, checkpoint: dict[str, Any]) -> dict[str, Any]:
    weights = dict(checkpoint.get("model") or {})
    if not weights:
        for shard in glob(escape(path.removesuffix(".pt")) + ".*safetensors"):
            weights |= load_file(shard)
    return weights | {f"generator.{k}": v for k, v in (checkpoint.get("generator") or {}).items()}


def _step(path: str, checkpoint: dict[str, Any]) -> int:
    optimizer = checkpoint.get("optim")
    if isinstance(optimizer, dict) and "training_step" in optimizer:
        return int(optimizer["training_step"]) - 1
    in_name = re.search(r"_step_(\d+)", os.path.basename(path))
    return int(in_name[1]) if in_name else 0
