"""Frees the gradients of their loss scale a little before the scaler or the optimizer would."""

import torch
from torch.optim import Optimizer

from ..util.protocols import LossScaler
from ..util.shadow import shadow


def unscale_once(scaler: LossScaler, optimizer: Optimizer) -> bool:
    """Returns False if the loop has done it already."""
    scale = getattr(scaler, "_scale", None)
    try:
        if scale is None or not getattr(optimizer, "_step_supports_amp_scaling", False):
            scaler.unscale_(optimizer)
            return True
        with shadow(scaler, _scale=torch.ones_like(scale)):  # This only looks for overflows.
            scaler.unscale_(optimizer)
    except RuntimeError as error:
        if "already been called" not in str(error):
            raise
        return False
    # A fused optimizer divides by the scale, where `unscale_` multiplies by its inverse. The two
    # round differently, unless the scale is a power of two.
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    if gradients := [p.grad for p in parameters if p.grad is not None]:
        torch._foreach_div_(gradients, scaler.get_scale())
    return True
