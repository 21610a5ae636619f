"""The state and history of edits, as one safetensors file beside a checkpoint.

The file holds data only. Which edits run is decided by the config alone.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ..errors import RunError, UsageError
from ..util.messages import logger
from ..store import tensor_files
from .pipeline import Pipeline, Stage


def beside(checkpoint: str) -> Path:
    # Not *.safetensors: OpenNMT takes every such file beside a checkpoint for a shard of it.
    return Path(checkpoint.removesuffix(".pt") + ".pt.edits")


def save(pipeline: Pipeline, path: Path) -> None:
    if not pipeline.stages:
        path.unlink(missing_ok=True)  # It belongs to the checkpoint that this one overwrites.
        return
    tensors: dict[str, Tensor] = {}
    about = [
        {
            "edit": _identity(stage),
            "state": _pack(stage.state, tensors),
            "history": _pack({n: stage.history.entries(n) for n in stage.history}, tensors),
        }
        for stage in pipeline.stages
    ]
    tensor_files.save(path, tensors, about, durable=True)


def restore(pipeline: Pipeline, path: Path) -> None:
    if not pipeline.stages:
        return
    if not path.exists():
        logger.warning("%s does not exist: the edits start with no state or history", path)
        return
    try:
        with tensor_files.opened(path) as (file, about):
            for stage in pipeline.stages:
                saved = next((entry for entry in about if entry["edit"] == _identity(stage)), None)
                if saved is None:
                    logger.warning("%s is not in %s, and starts afresh", stage.edit.label, path)
                else:
                    about.remove(saved)
                    _restore_stage(stage, saved, file)
    except RunError as error:
        raise UsageError(f"{error}. Remove it to resume without the edits' state") from error


def _restore_stage(stage: Stage, saved: Mapping[str, Any], file: Any) -> None:
    device = next(iter(stage.edit.params.values())).device
    stage.state.update(_unpack(saved["state"], file, device))
    for name, entries in saved["history"]["dict"]:
        for entry in entries["list"]:  # One at a time, so that the history is never held twice.
            stage.history.stage({name: _unpack(entry, file, device)})
            stage.history.commit()


def _identity(stage: Stage) -> list[Any]:
    return [stage.edit.use, {name: list(p.shape) for name, p in stage.edit.params.items()}]


def _pack(value: Any, tensors: dict[str, Tensor]) -> Any:
    """A value as JSON, with its tensors moved into `tensors`."""
    if isinstance(value, Tensor):
        key = str(len(tensors))
        tensors[key] = value
        return {"tensor": key, "on_cpu": value.is_cpu}
    if isinstance(value, Mapping):
        return {"dict": [[_pack(key, tensors), _pack(v, tensors)] for key, v in value.items()]}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [_pack(v, tensors) for v in value]}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError(f"context.state can keep tensors and numbers, not a {type(value).__name__}")


def _unpack(value: Any, file: Any, device: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return file.get_tensor(value["tensor"]).to("cpu" if value["on_cpu"] else device, copy=True)
    if "dict" in value:
        return {_unpack(key, file, device): _unpack(v, file, device) for key, v in value["dict"]}
    ((kind, items),) = value.items()
    unpacked = [_unpack(item, file, device) for item in items]
    return unpacked if kind == "list" else tuple(unpacked)
