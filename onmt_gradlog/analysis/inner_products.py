"""The inner product of every sentence's gradient with one direction, all in one pass.

Give each sentence's loss a weight w, and the gradient of the weighted sum is Σ wᵢ gᵢ. Its inner
product with a direction d is Σ wᵢ ⟨gᵢ, d⟩, whose derivative by wᵢ is what we want. That takes a
second backward pass, and no code for any type of layer.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from ..capture.attention import unfused
from ..util.shadow import shadow
from .adapter_protocol import Adapter


@contextmanager
def twice_differentiable(adapter: Adapter) -> Iterator[None]:
    """Run the forward pass and `inner_products` inside this."""
    with unfused(adapter.layout.attentions), torch.enable_grad(), ExitStack() as undo:
        undo.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
        torch.backends.cudnn.enabled = False
        for module in adapter.model.modules():
            if isinstance(module, nn.Embedding):
                undo.enter_context(shadow(module, sparse=False))
        yield


def inner_products(
    losses: Tensor, parameters: Sequence[Tensor], direction: Sequence[Tensor], norm: float = 1.0
) -> Tensor:
    """With `direction / norm`. A unit direction keeps a half-precision pass within its range."""
    weights = torch.ones_like(losses, requires_grad=True)
    gradients = torch.autograd.grad(
        losses, parameters, weights, create_graph=True, allow_unused=True
    )
    used = [
        (gradient, own.to_dense() if norm == 1 else own.to_dense() / norm)
        for gradient, own in zip(gradients, direction, strict=True)
        if gradient is not None and gradient.requires_grad
    ]
    outputs, tangents = zip(*used, strict=True)
    return torch.autograd.grad(outputs, weights, tangents)[0]
