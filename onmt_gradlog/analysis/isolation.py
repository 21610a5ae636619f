"""Extra passes through a model that leave its training exactly as it was."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..util.shadow import shadow


def random_state(device: torch.device) -> Callable[[], None]:
    """Returns a function that rewinds torch's generators to where they are now."""
    on_host = torch.get_rng_state()
    on_device = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def rewind() -> None:
        torch.set_rng_state(on_host)
        if on_device is not None:
            torch.cuda.set_rng_state(on_device, device)

    return rewind


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Afterwards the random generators and the model's buffers are as they were."""
    with ExitStack() as undo:
        undo.callback(random_state(next(model.parameters()).device))
        for module in model.modules():
            # OpenNMT's convolutions move a running average on every pass, even in eval mode.
            copies = {name: buffer.clone() for name, buffer in module.named_buffers(recurse=False)}
            if copies:
                undo.enter_context(shadow(module, _buffers=module._buffers | copies))
        yield


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode in which a backward pass still works."""
    with ExitStack() as undo:
        for module in model.modules():
            changes: dict[str, Any] = {"training": False}
            if isinstance(module, nn.RNNBase):  # cuDNN differentiates only in training mode.
                changes = {"training": True, "dropout": 0.0}
            if "dropout_p" in vars(module):  # Fused attention applies this in any mode.
                changes["dropout_p"] = 0.0
            undo.enter_context(shadow(module, **changes))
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
