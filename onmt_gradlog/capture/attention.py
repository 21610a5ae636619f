"""The weights of multi-head attention, also where a fused kernel never forms them."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..util.autocast import without_autocast_cache
from ..util.shadow import shadow
from .layout import ModuleCall

_MASKS = ("mask", "attn_mask")


def head_weights(call: ModuleCall) -> Tensor:
    """(batch, heads, queries, keys), before dropout.

    Where the pass gave none, the module runs again for the wanted sentences alone: off the
    graph, and without dropout, so that it draws no random number.
    """
    if call.output[1] is not None:
        return call.output[1]
    module, count = call.module, call.sentences

    def first(value: Any) -> Any:
        return value[:count] if isinstance(value, Tensor) and value.dim() > 2 else value

    masks = {name: first(call.kwargs[name]) for name in _MASKS if name in call.kwargs}
    with torch.no_grad(), without_autocast_cache(), ExitStack() as undo:
        for part in module.modules():
            undo.enter_context(shadow(part, training=False))
        return module.forward(
            *map(first, call.args), **call.kwargs | masks | {"return_attn": True}
        )[1]


@contextmanager
def unfused(attentions: Iterable[nn.Module]) -> Iterator[None]:
    """A fused kernel has no second derivative, and applies its dropout even in eval mode."""

    def ask_for_weights(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"return_attn": True}

    with ExitStack() as hooks:
        for module in attentions:
            if "return_attn" in inspect.signature(module.forward).parameters:
                hook = module.register_forward_pre_hook(ask_for_weights, with_kwargs=True)
                hooks.enter_context(hook)
        yield
