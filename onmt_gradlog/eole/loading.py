"""Opening an Eole model folder."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from eole.config.run import PredictConfig
from eole.models.model import get_model_class
from eole.models.model_saver import get_metadata
from eole.utils.loss import LossCompute
from safetensors import safe_open

from ..analysis.adapter_protocol import Loaded
from ..analysis.corpus_tags import PER_CORPUS
from ..errors import UsageError
from ..nmt.config_checks import transforms_of
from ..util.messages import describe_error, listed
from . import RELEASE
from .adapter import EoleAdapter, source
from .plan import rates_of


def step_folder(path: str) -> Path:
    """A model's own folder holds links into that of its newest step."""
    return (Path(path) / "config.json").resolve().parent


def load(path: str, device: torch.device) -> Loaded:
    try:
        with torch.random.fork_rng(devices=[]):  # Building a model draws its initial weights.
            metadata = get_metadata(path)
            config, running = (
                metadata["config"],
                PredictConfig(model_path=path, src="given", compute_dtype="fp32"),
            )
            model, vocabs, _ = get_model_class(config.model).for_inference(running, device_id=-1)
        known = source("trace", config)
        vars(config.training).update(model_path=path, gpu_ranks=[], lm_prior_model=None)
        criterion = LossCompute.from_config(config, model, vocabs).criterion
        adapter = EoleAdapter(model, criterion, vocabs, config, _corpora(path, config))
    except Exception as error:  # Each of its files has a library, and errors, of its own.
        raise UsageError(
            f"Eole {RELEASE} cannot open {path}, which is damaged or is another release's model "
            f"({describe_error(error)})"
        ) from error
    _require_every_weight(model, path)
    model.float().to(device).requires_grad_()
    in_name = re.fullmatch(r"step_(\d+)", step_folder(path).name)
    step = metadata["optim"]["training_step"] - 1 if "optim" in metadata else in_name and in_name[1]
    return Loaded(adapter, int(step or 0), known, rates_of(config, config.training))


def _corpora(path: str, config: Any) -> dict[str, dict[str, Any]]:
    saved = json.loads((Path(path) / "config.json").read_bytes()).get("data", {})
    if not saved.keys() - {"valid"}:  # A converted model keeps its tags with the transforms.
        tags: dict[str, str] = {}
        for end in ("prefix", "suffix"):
            of_end = getattr(config.transforms_configs, end)
            tags |= {key: getattr(of_end, key, None) or "" for key in PER_CORPUS[end]}
        saved = {"corpus": tags}
    return {
        name: corpus | {"transforms": transforms_of(corpus, config.transforms)}
        for name, corpus in saved.items()
    }


def _require_every_weight(model: torch.nn.Module, path: str) -> None:
    """Eole's loader leaves a weight that it does not find as uninitialised memory."""
    saved: set[str] = set()
    for shard in Path(path).glob("model.*.safetensors"):
        with safe_open(shard, "pt") as file:
            saved.update(file.keys())
    names_of_weight = defaultdict(list)  # A shared weight is saved under one of its names.
    for name, weight in model.named_parameters(remove_duplicate=False):
        names_of_weight[id(weight)].append(name)
    missing = [names[0] for names in names_of_weight.values() if saved.isdisjoint(names)]
    if not missing:
        return
    if any("lora_" in name for name in saved):
        cure = "It holds only LoRA's adapters: merge them into their base model first"
    else:
        cure = (
            "Eole does not save the weights that freeze_encoder or freeze_decoder froze. Take "
            "them from the model that training started from, and add them to this folder as "
            "model.01.safetensors"
        )
    raise UsageError(f"{path} has no weights for {listed(missing, 3)}. {cure}")
