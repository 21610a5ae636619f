"""The weights of multi-head attention, also where a fused kernel never forms them."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..util.twin import Twin
from .layout import ModuleCall, second_output

_MASKS = ("mask", "attn_mask")


def head_weights(call: ModuleCall) -> Tensor:
    """(batch, heads, queries, keys), before dropout.

    Where the pass gave none, a twin of the module runs for the wanted sentences alone: off the
    graph, and without dropout, so that it draws no random number.
    """
    if isinstance(weights := second_output(call), Tensor):
        return weights
    return _run_again(call, slice(call.sentences))


def head_logits(call: ModuleCall, rows: slice) -> Tensor:
    """(rows, heads, queries, keys): the scores that enter the softmax, with -inf at masked keys."""
    with _SoftmaxInput() as softmax:
        _run_again(call, rows)
    scores = softmax.scores[-1]
    # OpenNMT-py masks with -1e18, and Eole with the lowest number of the type.
    is_masked = scores <= max(-1e18, torch.finfo(scores.dtype).min)
    return scores.float().masked_fill(is_masked, -torch.inf)


def _run_again(call: ModuleCall, rows: slice) -> Tensor:
    def cut(value: object) -> object:
        if isinstance(value, Tensor) and value.dim() > 2 and len(value) > 1:  # It has rows.
            return value[rows]
        return value

    masks = {name: cut(call.kwargs[name]) for name in _MASKS if name in call.kwargs}
    kwargs = call.kwargs | masks
    if _takes_return_attn(call.module):
        kwargs["return_attn"] = True
    twin = Twin(call.module)
    for part in twin.model.modules():
        part.training = False
        if hasattr(part, "maybe_ckpt"):  # Checkpointing warns in a pass without gradients.
            vars(part)["maybe_ckpt"] = lambda layer, given: layer(given)
    with torch.no_grad(), twin.guarded():
        return twin.model.forward(*map(cut, call.args), **kwargs)[1]


class _SoftmaxInput(TorchFunctionMode):
    """Inside, it notes what each softmax is given, however the model calls it."""

    def __init__(self) -> None:
        super().__init__()
        self.scores: list[Tensor] = []

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if function in (nn.functional.softmax, torch.softmax, Tensor.softmax):
            self.scores.append(cast(Tensor, args[0]))
        return function(*args, **kwargs or {})


def _takes_return_attn(module: nn.Module) -> bool:
    return "return_attn" in inspect.signature(module.forward).parameters


@contextmanager
def unfused(attentions: Iterable[nn.Module]) -> Iterator[None]:
    """A fused kernel has no second derivative, and applies its dropout even in eval mode."""

    def ask_for_weights(
        module: nn.Module, args: object, kwargs: dict[str, object]
    ) -> tuple[object, dict[str, object]]:
        return args, kwargs | {"return_attn": True}

    with ExitStack() as hooks:
        for module in attentions:
            if _takes_return_attn(module):
                hook = module.register_forward_pre_hook(ask_for_weights, with_kwargs=True)
                hooks.enter_context(hook)
        yield
