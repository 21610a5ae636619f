"""The states of one forward and backward pass, cut into sentences without padding."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from ..datatypes.states import ENCODER_FINAL, Sentence, StateKey
from ..measure.values import on_host
from ..util.shadow import shadow
from .layout import FinalState, Layout, ModuleCall, Recurrent, Signal, Site
from .recurrent import Stretch, stretches
from .tape import Tape
from .taps import tapped_forward

# For each state, its rows in each sentence.
Rows = dict[StateKey, list[np.ndarray]]


class Selection:
    """The parts of a layout that some of its states need."""

    def __init__(self, layout: Layout, keys: Sequence[StateKey]) -> None:
        self.keys = {key.name: key for key in keys}
        finals = [part for part in layout.parts if isinstance(part, FinalState)]
        self.final = finals[0].sources if finals and ENCODER_FINAL in keys else []
        self.needed = {*keys, *self.final}
        parts = [part for part in layout.parts if self.needed.intersection(part.keys)]
        self.recurrent = [part for part in parts if isinstance(part, Recurrent)]
        self.signals = [part for part in parts if isinstance(part, Signal)]
        self.has_gradients = any(key.is_gradient for key in keys)


class StateCapture:
    """Run the forward pass inside `attached()`, then the backward pass, then call `finish()`."""

    def __init__(self, selection: Selection, sentences: int | None) -> None:
        self._selection = selection
        self.tape = Tape(sentences, selection.has_gradients)

    @contextmanager
    def attached(self) -> Iterator[None]:
        sites: dict[Site, set[bool]] = defaultdict(set)
        for signal in self._selection.signals:
            sites[signal.site].add(signal.key.is_gradient)
        with ExitStack() as hooks:
            for rnn in self._selection.recurrent:
                forward = partial(tapped_forward, rnn.module, self.tape)
                hooks.enter_context(shadow(rnn.module, forward=forward))
            for site, pending in sites.items():
                hook = partial(self._saw, site, pending)
                hooks.enter_context(site.module.register_forward_hook(hook, with_kwargs=True))
            yield

    def _saw(self, site: Site, pending: set[bool], module: nn.Module, *call: Any) -> None:
        if not pending:  # A second call serves an alignment loss, not the output.
            return
        tape = self.tape
        with tape.guarded():  # A fork's layer may differ; that must not stop its pass.
            tensor = site.pick(ModuleCall(module, call[0], call[1], call[2], tape.sentences))
            for is_gradient in pending:
                (tape.keep_gradient if is_gradient else tape.keep_value)(site, tensor, site.arrange)
        pending.clear()

    def finish(self, sentences: list[Sentence], target_length: int, loss_scale: float = 1) -> None:
        """Gives each sentence its states. `target_length` is that of the padded batch."""
        rows, selection = self.rows(loss_scale), self._selection
        for index, sentence in enumerate(sentences):
            own = {
                key: _unpadded(s[index], key, sentence, target_length) for key, s in rows.items()
            }
            if selection.final:
                ends = [own[key][:1] if key.reverse else own[key][-1:] for key in selection.final]
                own[ENCODER_FINAL] = np.hstack(ends)
            self.give(sentence, own)

    def give(self, sentence: Sentence, states: dict[StateKey, np.ndarray]) -> None:
        keys = sentence.state_keys = self._selection.keys
        sentence.states = {
            name: torch.from_numpy(states[key].copy())
            for name, key in keys.items()
            if key in states
        }

    @torch.no_grad()
    def rows(self, loss_scale: float) -> Rows:
        """Call before the weights change, since the gates are recomputed from them."""
        tape, selection = self.tape, self._selection
        if tape.error is not None:
            raise tape.error
        found = [
            one for rnn in selection.recurrent for one in stretches(rnn, tape, selection.needed)
        ]
        for key, site, select in selection.signals:
            if site in (kept := tape.gradients if key.is_gradient else tape.values):
                found.append(Stretch(key, select(kept[site])))

        parts: dict[StateKey, dict[int, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
        for (key, _, lengths), tensor in zip(
            found, on_host([s.values for s in found]), strict=True
        ):
            values = tensor.numpy() / loss_scale if key.is_gradient else tensor.numpy()
            for index, row in enumerate(values):
                parts[key][index].append(row[: lengths[index]] if lengths else row)
        return {
            key: [own[0] if len(own) == 1 else np.concatenate(own) for own in by_sentence.values()]
            for key, by_sentence in parts.items()
        }


def _unpadded(state: np.ndarray, key: StateKey, sentence: Sentence, targets: int) -> np.ndarray:
    if key.rows == "tgt":  # A convolutional decoder puts zeros and earlier chunks first.
        state = state[-targets:]
    return state[: sentence.length(key.rows), : sentence.length(key.columns)]
