"""Each token's loss in a loop that we do not control, from the graph of its cross-entropy."""

from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..analysis.micro_batch import NO_TOKEN
from ..capture.token_losses import nearby_operations
from ..measure.values import start_copy_to_host
from .module_calls import Output

# Between the criterion and `backward` there may be a sum of terms, a division and a loss scale.
_DEPTH = 12
_TOLERANCE = 0.1  # Of the fingerprints' mean size. It allows for half precision.


class Criterion(NamedTuple):
    """What one cross-entropy saw, flat and on its way to the host."""

    gold: Tensor  # NO_TOKEN where a position is ignored.
    log_probs: Tensor
    fingerprint: Tensor


class Tokens(NamedTuple):
    """The same as (rows, time), with the model's output that it came from."""

    gold: ndarray
    log_probs: ndarray
    output: Output
    start: int  # The position in that output of the first token.


@torch.no_grad()
def criterion_under(loss: Tensor) -> Criterion | None:
    """Call before the backward pass, which frees what the graph has saved."""
    node = next(nearby_operations(loss, "NllLoss", _DEPTH), None)
    if node is None or node._saved_self.dim() < 2 or node._saved_self.shape[1] < 2:
        return None
    log_probs, gold = node._saved_self, node._saved_target.long()
    # Some versions of torch give this number without its sign.
    ignored = (node._saved_ignore_index + 2**63) % 2**64 - 2**63
    is_ignored = gold == ignored
    of_gold = log_probs.gather(1, gold.masked_fill(is_ignored, 0).unsqueeze(1))
    fingerprint = log_probs[:, -1] - log_probs[:, -2]
    parts = gold.masked_fill(is_ignored, NO_TOKEN), of_gold.float(), fingerprint.float()
    return Criterion(*(start_copy_to_host(part.reshape(-1)) for part in parts))


def by_row(criterion: Criterion, outputs: list[Output], rows: int) -> Tokens | None:
    """A loop may flatten its logits in either order, and drop their first or last position.

    So each way is tried, and the one whose fingerprints agree is right.
    """
    gold, log_probs, fingerprint = (part.numpy() for part in criterion)
    time, rest = divmod(len(gold), rows)
    if rest or not time:
        return None
    for output in outputs:
        if output.fingerprint is None or output.axis is None:
            continue
        if output.axis == output.fingerprint.dim():  # That is the axis of the logits.
            continue
        expected = np.moveaxis(output.fingerprint.numpy(), output.axis, 0).reshape(rows, -1)
        spare = expected.shape[1] - time
        for start in sorted({0, spare}) if spare >= 0 else ():
            for order in ("C", "F"):
                arranged = [
                    flat.reshape((rows, time), order=order)
                    for flat in (fingerprint, gold, log_probs)
                ]
                if _agree(arranged[0], expected[:, start : start + time]):
                    return Tokens(arranged[1], arranged[2], output, start)
    return None


def _agree(first: ndarray, second: ndarray) -> bool:
    is_finite = np.isfinite(first) & np.isfinite(second)
    first, second = first[is_finite], second[is_finite]
    if not len(first):
        return False
    return bool(np.abs(first - second).mean() <= _TOLERANCE * np.abs(second - second.mean()).mean())
