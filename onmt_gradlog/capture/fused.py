"""A look inside a fused `nn.LSTM` or `nn.GRU`, by running it one layer at a time.

Each layer goes through the same fused kernel, with `dropout` between layers as the kernel
would apply it. On the CPU the result and the random stream are bit-identical. cuDNN keeps
its own dropout state, so there this pass draws other masks than the whole module would.
"""

import warnings
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from ..util.shadow import shadow
from .tape import Tape
from .unroll import LayerPass


class FusedTap:
    def __init__(self, rnn: nn.RNNBase, sentences: int, gradients: bool) -> None:
        self._rnn = rnn
        self._is_lstm = isinstance(rnn, nn.LSTM)
        self._directions = 2 if rnn.bidirectional else 1
        self._gradients = gradients
        self._sentences = sentences
        self._tape = Tape(sentences)
        self._lengths: Tensor | None = None

    def attached(self) -> AbstractContextManager[None]:
        return shadow(self._rnn, forward=self._forward)

    def _forward(self, sequence: Any, hx: Any = None) -> tuple[Any, Any]:
        rnn, tape, directions = self._rnn, self._tape, self._directions
        packed = sequence if isinstance(sequence, PackedSequence) else None
        if packed is None:
            # The kernel works time-first, and dropout masks follow the memory layout.
            data = sequence.transpose(0, 1) if rnn.batch_first else sequence
            batch, order, restore = data.shape[1], None, None
        else:
            data, order, restore = packed.data, packed.sorted_indices, packed.unsorted_indices
            batch = int(packed.batch_sizes[0])
        by_sentence = partial(_batch_first, packed=packed)
        self._lengths = _lengths(data, packed)[: self._sentences]

        if hx is None:
            zeros = data.new_zeros(rnn.num_layers * directions, batch, rnn.hidden_size)
            initial = [zeros, zeros] if self._is_lstm else [zeros]
        else:
            initial = [_reordered(state, order) for state in (hx if self._is_lstm else [hx])]

        def state_by_sentence(state: Tensor) -> Tensor:
            return _reordered(state, restore).transpose(0, 1)  # (batch, directions, units)

        # One split per state, as in the kernel, so that gradients add up in the same order.
        starts = zip(*(state.split(directions) for state in initial), strict=True)
        finals = []
        for layer, start in enumerate(starts):
            if layer and rnn.dropout and rnn.training:
                data = dropout(data, rnn.dropout)
            tape.keep_value(("input", layer), data, by_sentence)
            data, *final = self._run_layer(layer, data, start, packed)
            tape.keep_value(("output", layer), data, by_sentence)
            for index, state in enumerate(start):
                tape.keep_value(("initial", layer, index), state, state_by_sentence)
            if self._gradients:
                tape.keep_gradient(("output", layer), data, by_sentence)
                for index, state in enumerate(final):
                    tape.keep_gradient(("final", layer, index), state, state_by_sentence)
            finals.append(final)

        states = [_reordered(torch.cat(layers), restore) for layers in zip(*finals, strict=True)]
        hidden = tuple(states) if self._is_lstm else states[0]
        if packed is not None:
            return packed._replace(data=data), hidden
        return (data.transpose(0, 1) if rnn.batch_first else data), hidden

    def _run_layer(
        self, layer: int, data: Tensor, start: tuple[Tensor, ...], packed: PackedSequence | None
    ) -> tuple[Tensor, ...]:
        rnn = self._rnn
        kernel: Any = torch.lstm if self._is_lstm else torch.gru
        weights = [
            w for direction in range(self._directions) for w in self._weights(layer, direction)
        ]
        shared = (start if self._is_lstm else start[0], weights, rnn.bias, 1, 0.0, rnn.training)
        with warnings.catch_warnings():
            # cuDNN notes that one layer's weights are not a whole buffer, and copies them.
            warnings.filterwarnings("ignore", "RNN module weights are not part of")
            if packed is None:
                return kernel(data, *shared, rnn.bidirectional, False)
            return kernel(data, packed.batch_sizes, *shared, rnn.bidirectional)

    def _weights(self, layer: int, direction: int) -> list[Any]:
        return list(self._rnn.all_weights[layer * self._directions + direction])

    def layer_pass(self, layer: int, direction: int) -> LayerPass:
        values, gradients, units = self._tape.values, self._tape.gradients, self._rnn.hidden_size
        own_units = slice(direction * units, (direction + 1) * units)
        states = range(2 if self._is_lstm else 1)
        h = self.reading_order(values["output", layer][..., own_units], direction)
        result = LayerPass(
            self._weights(layer, direction),
            self.reading_order(values["input", layer], direction),
            h,
            [values["initial", layer, index][:, direction] for index in states],
        )
        if gradients:
            outside = [torch.zeros_like(h) for _ in states]
            if ("output", layer) in gradients:
                from_above = gradients["output", layer][..., own_units]
                outside[0] += self.reading_order(from_above, direction)
            ends = torch.arange(len(h), device=h.device), self._ends(h)
            for index in states:
                if ("final", layer, index) in gradients:
                    outside[index][ends] += gradients["final", layer, index][:, direction]
            result.dh, result.dc = outside[0], outside[-1]
        return result

    def reading_order(self, sequence: Tensor, direction: int) -> Tensor:
        """For the reverse direction, each sentence mirrored within its length. Its own inverse."""
        if not direction:
            return sequence
        times = torch.arange(sequence.shape[1], device=sequence.device)
        ends = self._ends(sequence)[:, None]
        mirrored = torch.where(times <= ends, ends - times, times)
        return sequence.take_along_dim(mirrored[..., None], dim=1)

    def _ends(self, like: Tensor) -> Tensor:
        assert self._lengths is not None
        return self._lengths.to(like.device) - 1


def _reordered(state: Tensor, order: Tensor | None) -> Tensor:
    return state if order is None else state.index_select(1, order)


def _batch_first(data: Tensor, packed: PackedSequence | None) -> Tensor:
    if packed is None:
        return data.transpose(0, 1)
    return pad_packed_sequence(packed._replace(data=data), batch_first=True)[0]


def _lengths(data: Tensor, packed: PackedSequence | None) -> Tensor:
    """How far the layer reads each sentence: without packing, it reads the padding too."""
    if packed is None:
        return torch.full((data.shape[1],), len(data))
    return pad_packed_sequence(packed._replace(data=data.detach()[:, 0]))[1]
