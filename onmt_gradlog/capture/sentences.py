"""The states of one forward and backward pass, cut into sentences without padding."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from ..records.rows import Sentence
from .cells import CellTap
from .fused import FusedTap
from .layout import GRADIENT_SIGNALS, Layout, Recurrent, Signal
from .tape import Tape
from .unroll import unroll


class StateCapture:
    """Run the forward pass inside `attached()`, then the backward pass, then call `finish()`.

    `sentences` holds the tokens of the first rows of the batch. `target_length` is the
    padded length of its targets.
    """

    def __init__(
        self, layout: Layout, names: Sequence[str], sentences: list[Sentence], target_length: int
    ) -> None:
        self._names = names
        self._sentences = sentences
        self._target_length = target_length
        self._tape = Tape(len(sentences))
        self._signals = [signal for signal in layout.signals if signal.name in names]
        self._seen: set[str] = set()
        self._error: Exception | None = None
        self._taps: list[tuple[Recurrent, FusedTap | CellTap]] = []
        for stack in layout.recurrent:
            if wanted := set(names).intersection(stack.names()):
                gradients = any(name.endswith(GRADIENT_SIGNALS) for name in wanted)
                if isinstance(stack.source, nn.RNNBase):
                    self._taps.append((stack, FusedTap(stack.source, len(sentences), gradients)))
                else:
                    self._taps.append((stack, CellTap(stack.source, len(sentences), gradients)))

    def __len__(self) -> int:
        return len(self._sentences)

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for _, tap in self._taps:
                hooks.enter_context(tap.attached())
            for signal in self._signals:
                hook = partial(self._saw, signal)
                hooks.enter_context(signal.site.module.register_forward_hook(hook))
            yield

    def _saw(self, signal: Signal, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if signal.name in self._seen:  # A second call serves an alignment loss, not the output.
            return
        self._seen.add(signal.name)
        try:
            tensor = signal.site.pick(args, output)
            keep = (
                self._tape.keep_gradient if signal.name.endswith(".dh") else self._tape.keep_value
            )
            keep(signal.name, tensor, signal.site.arrange)
        except Exception as error:  # A fork's layer may differ; that must not stop its pass.
            self._error = error

    @torch.no_grad()
    def finish(self, loss_scale: float = 1.0) -> list[Sentence]:
        """Call before the weights change, since the gates are recomputed from them."""
        if self._error is not None:
            raise self._error
        padded: dict[Any, Tensor] = self._tape.values | self._tape.gradients
        for stack, tap in self._taps:
            padded |= self._recurrent_states(stack, tap)
        padded = {name: padded[name] for name in self._names if name in padded}
        for name, states in _on_host(padded).items():
            if name.endswith(GRADIENT_SIGNALS):
                states /= loss_scale
            for sentence, state in zip(self._sentences, states, strict=True):
                sentence.states[name] = self._without_padding(name, state, sentence).clone()
        return self._sentences

    def _recurrent_states(self, stack: Recurrent, tap: FusedTap | CellTap) -> dict[str, Tensor]:
        states, final = {}, []
        for layer, direction in product(range(stack.layers), range(stack.directions)):
            prefix, seen = stack.prefix(layer, direction), tap.layer_pass(layer, direction)
            wanted = {name.removeprefix(prefix) for name in self._names if name.startswith(prefix)}
            signals = unroll(seen) if wanted - {"h"} else {"h": seen.h}
            for signal in wanted.intersection(signals):
                states[prefix + signal] = tap.reading_order(signals[signal], direction)
            if stack.side == "encoder" and layer == stack.layers - 1:
                ends = [len(sentence.src) - 1 for sentence in self._sentences]
                final.append(seen.h[torch.arange(len(ends)), torch.tensor(ends)])
        if final:
            states["encoder.final"] = torch.cat(final, dim=1)[:, None]
        return states

    def _without_padding(self, name: str, state: Tensor, sentence: Sentence) -> Tensor:
        if name.startswith("encoder."):
            return state[: len(sentence.src)]
        # A convolutional decoder puts zeros and earlier chunks before the present targets.
        rows = state[-self._target_length :][: len(sentence.tgt)]
        return rows[:, : len(sentence.src)] if name == "attention" else rows


def _on_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """With one copy from the device for all of them."""
    if all(tensor.is_cpu for tensor in tensors.values()):
        return tensors
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors.values()]).cpu()
    parts = flat.split([tensor.numel() for tensor in tensors.values()])
    return {
        name: part.view(t.shape) for (name, t), part in zip(tensors.items(), parts, strict=True)
    }
