"""Extra passes through a model that leave its training exactly as it was."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.attention import unfused
from ..util.autocast import without_autocast_cache
from ..util.shadow import shadow
from .adapter_protocol import Adapter


def random_state(device: torch.device) -> Callable[[], None]:
    """Returns a function that rewinds torch's generators to where they are now.

    `torch.random.fork_rng` would set the GPU's generator even if nothing was drawn, and each
    setting makes cuDNN reseed its dropout.
    """
    on_host = torch.get_rng_state()
    module = getattr(torch, device.type, None) if device.type != "cpu" else None
    on_device = module.get_rng_state(device) if module else None

    def rewind() -> None:
        torch.set_rng_state(on_host)
        if module and on_device is not None and not module.get_rng_state(device).equal(on_device):
            module.set_rng_state(on_device, device)

    return rewind


def autocast_state(device: torch.device) -> Callable[[], AbstractContextManager[Any]]:
    """Returns a function that enters autocast as it is now."""
    if hasattr(torch, "get_autocast_dtype"):
        enabled = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(
            device.type
        )
        dtype = torch.get_autocast_dtype(device.type) if enabled else None
    elif device.type == "cpu":  # Before torch 2.4.
        dtype = torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    else:
        dtype = torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
    return partial(torch.autocast, device.type, dtype) if dtype else nullcontext


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Afterwards the random generators, the buffers and the decoder's state are as they were."""
    with without_autocast_cache(), ExitStack() as undo:
        undo.callback(random_state(next(model.parameters()).device))
        for module in model.modules():
            # OpenNMT's convolutions move a running average on every pass, even in eval mode.
            copies = {name: buffer.clone() for name, buffer in module.named_buffers(recurse=False)}
            if copies:
                undo.enter_context(shadow(module, _buffers=module._buffers | copies))
            if isinstance(state := vars(module).get("state"), dict):
                undo.enter_context(shadow(module, state=dict(state)))
        yield


@contextmanager
def evaluating(adapter: Adapter) -> Iterator[None]:
    """Eval mode in which a backward pass still works, and which leaves no trace."""
    with undisturbed(adapter.model), unfused(adapter.layout.attentions), ExitStack() as undo:
        undo.enter_context(adapter.plain_kernels())
        for module in adapter.model.modules():
            changes: dict[str, Any] = {"training": False}
            if isinstance(module, nn.RNNBase):  # cuDNN differentiates only in training mode.
                changes = {"training": True, "dropout": 0.0}
            undo.enter_context(shadow(module, **changes))
        undo.enter_context(torch.enable_grad())
        yield


@contextmanager
def states_only(model: nn.Module) -> Iterator[None]:
    """A backward pass reaches every state, from the embeddings on, and no parameter."""

    def start_graph(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return output.detach().requires_grad_().clone()

    with ExitStack() as undo:
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.requires_grad_(False)
                undo.callback(parameter.requires_grad_, True)
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                undo.enter_context(module.register_forward_hook(start_graph))
        undo.enter_context(torch.enable_grad())
        yield
