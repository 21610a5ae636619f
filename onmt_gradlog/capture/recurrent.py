"""From the calls of an RNN on a tape to its signals."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..datatypes.states import StateKey
from .layout import Recurrent
from .tape import LayerCall, Tape
from .unroll import LayerPass


class Stretch(NamedTuple):
    """A state over some of the time. Its stretches, end to end, are the whole of it."""

    key: StateKey
    values: Tensor  # (sentences, time, ...)
    lengths: list[int] | None = None


def stretches(rnn: Recurrent, tape: Tape, wanted: Collection[StateKey]) -> Iterator[Stretch]:
    calls = tape.calls.get(rnn.module, [])
    for (layer, direction), keys in rnn.keys_by_layer().items():
        own = [call for call in calls if call.layer == layer]
        if not (keys := [key for key in keys if key in wanted]) or not own:
            continue
        reached = any(key in tape.gradients for call in own for key in _gradient_keys(call))
        together = _are_single_tokens(own, tape)
        for group in [own] if together else [[call] for call in own]:
            lengths = group[0].lengths
            seen = _layer_pass(group, tape, direction, len(rnn.cell.states), reached)
            only_h = [key.signal for key in keys] == ["h"]
            signals = {"h": seen.h} if only_h else rnn.cell.unroll(seen)
            for key in (key for key in keys if key.signal in signals):
                values = signals[key.signal]
                if together:
                    values = values.view(len(group), -1, values.shape[2]).transpose(0, 1)
                elif direction:
                    values = _mirrored(values, lengths)
                yield Stretch(key, values, lengths)


def _gradient_keys(call: LayerCall) -> list[tuple[str | int, ...]]:
    return [(call.number, "output"), (call.number, "final", 0), (call.number, "final", 1)]


def _are_single_tokens(calls: Sequence[LayerCall], tape: Tape) -> bool:
    """Such calls are unrolled as one batch, where each row has its own initial state."""
    first = calls[0]
    return all(
        call.lengths is None
        and call.batch_size == first.batch_size
        and tape.values[call.number, "output"].shape[1] == 1
        and all(a is b for a, b in zip(call.weights[0], first.weights[0], strict=True))
        for call in calls
    )


def _layer_pass(
    calls: Sequence[LayerCall], tape: Tape, direction: int, states: int, reached: bool
) -> LayerPass:
    weights, lengths = calls[0].weights[direction], calls[0].lengths
    units = weights[1].shape[1]

    def kept(source: dict, *what: str | int) -> Tensor | None:
        found = [source.get((call.number, *what)) for call in calls]
        if (like := next((tensor for tensor in found if tensor is not None), None)) is None:
            return None
        return torch.cat([torch.zeros_like(like) if tensor is None else tensor for tensor in found])

    def as_read(sequence: Tensor | None, own_units: bool = True) -> Tensor:
        assert sequence is not None
        part = sequence[..., direction * units : (direction + 1) * units] if own_units else sequence
        return _mirrored(part, lengths) if direction else part

    inputs, h = as_read(kept(tape.values, "input"), False), as_read(kept(tape.values, "output"))
    given = (kept(tape.values, "initial", index) for index in range(states))
    initial = [torch.zeros_like(h[:, 0]) if s is None else s[:, direction] for s in given]
    from_above = kept(tape.gradients, "output")
    from_later = [kept(tape.gradients, "final", index) for index in range(states)]
    incoming = [torch.zeros_like(h) for _ in range(states)] if reached else []
    if from_above is not None:
        incoming[0] += as_read(from_above)
    for total, gradient in zip(incoming, from_later, strict=False):
        if gradient is not None:
            total[torch.arange(len(h), device=h.device), _ends(h, lengths)] += gradient[
                :, direction
            ]
    return LayerPass(weights, inputs, h, initial, incoming)


def _mirrored(sequence: Tensor, lengths: list[int] | None) -> Tensor:
    """Each sentence reversed within its length. Without packing, padding is read too."""
    if lengths is None or min(lengths) == sequence.shape[1]:
        return sequence.flip(1)
    rows, time = sequence.shape[:2]
    places = [
        row * time + (n - 1 - t if t < n else t)
        for row, n in enumerate(lengths)
        for t in range(time)
    ]
    index = torch.tensor(places).to(sequence.device)
    return sequence.flatten(0, 1).index_select(0, index).unflatten(0, (rows, time))


def _ends(sequence: Tensor, lengths: list[int] | None) -> Tensor:
    return torch.tensor(lengths or [sequence.shape[1]] * len(sequence)).to(sequence.device) - 1
