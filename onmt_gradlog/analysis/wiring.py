"""Tests what a model's predictions depend on, with a few passes over one micro-batch.

A gradient is exactly zero where there is no dependence, however the model was initialised. So two
backward passes show whether a position can see later targets, and a row the other rows.
"""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import count

import torch
from torch import Tensor, nn

from ..diagnose.facts import Wiring
from .isolation import states_only, undisturbed_in_eval_mode
from .lookups import TokenVectors, noting_lookups, row_inputs, tables_of, token_vectors
from .micro_batch import NO_TOKEN, MicroBatch, Rerun, RowInput

# Matches `pos_embedding`, `positions` and `wpe`, but not `post_attention_layernorm`.
_POSITIONS = re.compile(r"pos(?!t)|\bw?pe\b", re.IGNORECASE)


def check_wiring(model: nn.Module, micro_batch: MicroBatch) -> Wiring:
    """In eval mode, where dropout is off and batch normalisation takes each row by itself."""
    with undisturbed_in_eval_mode(model), states_only(model):
        with noting_lookups(model) as lookups:
            rerun = micro_batch.run_again(autocast=False)
        tokens = token_vectors(lookups, rerun)
        on_later_targets = _on_later_targets(rerun, tokens)
        on_other_rows = None
        if len(rerun.losses) > 1 and not _always_uses_batch_statistics(model):
            on_other_rows = _on_other_rows(rerun, row_inputs(lookups, rerun))
    on_source_order = None
    if tokens and not tokens[0].is_target and _should_know_order(model):
        on_source_order = _on_source_order(model, micro_batch, tokens[0], _result(rerun).detach())
    return Wiring(on_later_targets, on_other_rows, on_source_order)


def _on_later_targets(rerun: Rerun, tokens: Sequence[TokenVectors]) -> float | None:
    """Takes the loss of the first half of each target, which must not depend on the second."""
    targets = [lookup for lookup in tokens if lookup.is_target]
    if not targets or rerun.gold is None or rerun.token_losses is None:
        return None
    target = targets[-1]  # An autoencoder's source looks like its target, but is read earlier.
    is_token = rerun.gold != NO_TOKEN
    is_early = is_token.cumsum(dim=1) <= is_token.sum(dim=1, keepdim=True) // 2
    loss = rerun.token_losses.where(is_early, 0).sum()
    (gradient,) = _gradients(loss, [target.lookup.vectors])
    sizes = target.rows_first(gradient).norm(dim=2)
    is_allowed = torch.arange(sizes.shape[1], device=sizes.device) < is_early.sum(1, keepdim=True)
    return _ratio(sizes.where(~is_allowed, 0).norm(), sizes.where(is_allowed, 0).norm())


def _on_other_rows(rerun: Rerun, inputs: Sequence[RowInput]) -> float | None:
    if not inputs:
        return None
    rows = len(rerun.losses)
    middle = rows // 2  # An RNN that runs over the rows lets the first see no other.
    gradients = _gradients(rerun.losses[middle], [given.tensor for given in inputs])
    by_row = [
        gradient.movedim(given.axis, 0).reshape(rows, -1).norm(dim=1)
        for gradient, given in zip(gradients, inputs, strict=True)
    ]
    sizes = torch.stack(by_row).norm(dim=0).cpu()
    return _ratio(sizes[torch.arange(rows) != middle].norm(), sizes[middle])


def _on_source_order(
    model: nn.Module, micro_batch: MicroBatch, source: TokenVectors, usual: Tensor
) -> float | None:
    """Swaps the vectors of the first two source tokens, before any position is added to them."""
    if source.rows_first(source.lookup.ids).shape[1] < 2:
        return None
    # In a row of one token, the swap would bring in padding. A length of 0 is an unknown one.
    rows = torch.from_numpy(micro_batch.lines().source_tokens != 1)

    def change(first_two: list[int]) -> Tensor:
        numbers = count()

        def rearrange(module: nn.Module, args: object, vectors: Tensor) -> Tensor:
            if next(numbers) != source.lookup.number:
                return vectors
            by_row = source.rows_first(vectors)
            changed = torch.cat([*(by_row[:, [i]] for i in first_two), by_row[:, 2:]], dim=1)
            return changed.movedim(0, source.axis).contiguous()

        # With gradients on, as in the usual pass, so that torch chooses the same kernels.
        with undisturbed_in_eval_mode(model), states_only(model), ExitStack() as hooks:
            for table in tables_of(model):
                hooks.enter_context(table.register_forward_hook(rearrange))
            result = _result(micro_batch.run_again(autocast=False)).detach()
        return (result - usual).cpu()[rows].norm()

    return _ratio(change([1, 0]), change([1, 1]))


def _result(rerun: Rerun) -> Tensor:
    return rerun.losses if rerun.token_losses is None else rerun.token_losses


def _gradients(loss: Tensor, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    found = torch.autograd.grad(loss, inputs, retain_graph=True, materialize_grads=True)
    return [gradient.float() for gradient in found]


def _ratio(part: Tensor, whole: Tensor) -> float | None:
    ratio = (part / whole).cpu()
    return float(ratio) if ratio.isfinite() else None


def _always_uses_batch_statistics(model: nn.Module) -> bool:
    return any(
        isinstance(module, nn.modules.batchnorm._BatchNorm) and not module.track_running_stats
        for module in model.modules()
    )


def _should_know_order(model: nn.Module) -> bool:
    """Only a Transformer's encoder loses the order by mistake. A mean encoder does so on purpose.

    Learnt positions may start too small to show, so a model that has any is not tested.
    """
    # torch, OpenNMT-py and Eole all give their class this name.
    classes = {cls.__name__ for module in model.modules() for cls in type(module).__mro__}
    has_learnt_positions = any(_POSITIONS.search(name) for name, _ in model.named_parameters())
    return "TransformerEncoderLayer" in classes and not has_learnt_positions
