"""Replays a step that went non-finite, to find the module where it began."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from .blame import Blame
from .isolation import states_only, undisturbed
from ..util.ranks import Peers
from ..records.rows import StepRow
from ..util.shadow import shadow
from ..opennmt import release
from ..opennmt.adapter import Words

_SHOWN_SENTENCES = 128


@dataclass(frozen=True)
class Pass:
    """All that it takes to repeat one call of the model in training."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    chunk: int  # Under `truncated_decoder`, which of its batch's chunks it is.
    decoder_state: dict[str, Any]
    rewind: Callable[[], None]


def explain(
    trainer: Any,
    vocabs: Any,
    peers: Peers,
    row: StepRow,
    batches: Sequence[Any],
    passes: Sequence[Pass],
) -> tuple[str, str]:
    """Where the fault began, and the batch as text. Each rank replays its own batches."""
    culprit = failure = None
    suspects, text = passes, ""
    try:
        for one in passes:
            if culprit := _replay(trainer, row, batches, one):
                suspects = [one]
                break
    except Exception as error:  # The diagnosis must not get in the way of the verdict.
        failure = f"{type(error).__name__}: {error}"
    if vocabs is not None:
        text = _as_text(Words(trainer.model, vocabs), suspects)

    for rank, (found, its_text) in enumerate(peers.gather((culprit, text))):
        if found:
            where = f" on rank {rank}" if peers.size > 1 else ""
            return f"In a replay{where}, the first to go bad was {found}.", its_text
    if failure:
        return f"The step could not be replayed ({failure}).", text
    return (
        "In a replay every module's forward and backward output was finite, so the fault is in "
        "the gradient of these parameters themselves, or in a hook on them.",
        text,
    )


def _replay(trainer: Any, row: StepRow, batches: Sequence[Any], one: Pass) -> str | None:
    model, blame = trainer.model, Blame(trainer.model)
    batch = next(batch for batch in batches if release.model_inputs(batch)[0] is one.args[0])
    size = trainer.trunc_size
    chunk = {"trunc_start": one.chunk * size, "trunc_size": size} if size else {}
    on_gpu = one.args[0].is_cuda
    with (
        undisturbed(model),
        states_only(model),
        shadow(model.decoder, state=dict(one.decoder_state)),
    ):
        one.rewind()
        with (
            blame.attached(),
            torch.autocast("cuda") if on_gpu and trainer.optim.amp else nullcontext(),
        ):
            loss, _ = trainer.train_loss(batch, *model(*one.args, **one.kwargs), **chunk)
        blame.check("the loss", loss)
        if blame.culprit is None:
            (loss * (row.loss_scale / row.normalization)).backward()
    return blame.culprit


def _as_text(words: Words, passes: Sequence[Pass]) -> str:
    sentences = [
        sentence
        for one in passes
        if len(one.args) >= 3  # A fork may call its model in some other way.
        for sentence in words.sentences(*one.args[:3])
    ]
    lines = [f"  {' '.join(s.src)} => {' '.join(s.tgt)}" for s in sentences[:_SHOWN_SENTENCES]]
    if len(sentences) > len(lines):
        lines.append(f"  and {len(sentences) - len(lines)} more")
    return "\n".join(["The batch:", *lines])
