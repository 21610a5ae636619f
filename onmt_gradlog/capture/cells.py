"""A look at a stack of `LSTMCell`s or `GRUCell`s that a decoder calls once per token."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .tape import Tape
from .unroll import LayerPass


class CellTap:
    def __init__(self, cells: Sequence[nn.RNNCellBase], sentences: int, gradients: bool) -> None:
        self._cells = cells
        self._gradients = gradients
        self._tape = Tape(sentences)
        self._calls = [0] * len(cells)

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer, cell in enumerate(self._cells):
                hooks.enter_context(cell.register_forward_hook(partial(self._saw, layer)))
            yield

    def _saw(self, layer: int, cell: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        time, is_lstm = self._calls[layer], isinstance(cell, nn.LSTMCell)
        self._calls[layer] += 1
        h = output[0] if is_lstm else output
        self._tape.keep_value(("input", layer, time), args[0])
        self._tape.keep_value(("h", layer, time), h)
        # No hook on c: CUDA's fused cell would hide its path through the same step's h.
        if self._gradients:
            self._tape.keep_gradient(("h", layer, time), h)
        if time == 0:
            for index, state in enumerate(args[1] if is_lstm else [args[1]]):
                self._tape.keep_value(("initial", layer, index), state)

    def layer_pass(self, layer: int, direction: int) -> LayerPass:
        cell, times = self._cells[layer], range(self._calls[layer])
        values, gradients = self._tape.values, self._tape.gradients
        states = range(2 if isinstance(cell, nn.LSTMCell) else 1)
        result = LayerPass(
            [cell.weight_ih, cell.weight_hh, *([cell.bias_ih, cell.bias_hh] if cell.bias else [])],
            torch.stack([values["input", layer, time] for time in times], dim=1),
            torch.stack([values["h", layer, time] for time in times], dim=1),
            [values["initial", layer, index] for index in states],
            dh_is_total=True,
        )
        if gradients:
            unused = torch.zeros_like(result.h[:, 0])
            result.dh = torch.stack([gradients.get(("h", layer, t), unused) for t in times], dim=1)
        return result

    def reading_order(self, sequence: Tensor, direction: int) -> Tensor:
        return sequence
