"""The states of a user's RNNs, however the loop calls them between two steps."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from ..analysis.evaluation import choose_states
from ..capture.layout import Recurrent
from ..capture.parameters import Parameters
from ..capture.state_capture import Rows, Selection, StateCapture
from ..capture.tape import Tape
from ..capture.taps import tapped_forward
from ..datatypes.states import Sentence
from ..options import Options
from ..util.globs import matches
from ..util.intercept import intercept
from ..util.messages import logger
from .model import describe


@dataclass
class Told:
    """What `log_batch` said of a batch."""

    lengths: list[int]
    tokens: list[list[str]] | None


@dataclass
class _Batch:
    """The calls that lead to one backward pass."""

    capture: StateCapture
    told: Told | None
    gradient_marks: Any
    modes: dict[nn.Module, bool] = field(default_factory=dict)

    @property
    def counts(self) -> bool:
        """Not if it was a look at the model that no backward pass followed."""
        frozen = not self.capture.tape.awaits_gradients and all(self.modes.values())
        return bool(self.capture.tape.gradients) or frozen

    @property
    def size(self) -> int:
        sizes = (max(c.batch_size for c in calls) for calls in self.capture.tape.calls.values())
        return len(self.told.lengths) if self.told else min(sizes, default=0)


class LoopStates:
    def __init__(self, parameters: Parameters, options: Options) -> None:
        self._parameters = parameters
        self._options = options
        self._stand_ins = ExitStack()
        self._uncompiled_call = torch.compiler.disable(self._call)
        self._batches: list[_Batch] = []
        self._told: Told | None = None
        self._starts_a_batch = False
        self._said: set[str] = set()
        layout = describe(parameters.model)
        if layout.parts:
            choose_states("gradlog_states", options.gradlog_states, layout.offered(), {})

    def arm(self) -> None:
        """The model is looked at anew, since a loop may add a layer."""
        layout, globs = describe(self._parameters.model), self._options.gradlog_states or ["*"]
        for gap in layout.gaps:
            self._say(gap)
        self._selection = Selection(layout, [k for k in layout.offered() if matches(k.name, globs)])
        self._selection.has_gradients = True  # They also show where a batch ends.
        for rnn in self._selection.recurrent:
            call = partial(self._uncompiled_call, rnn.module)
            self._stand_ins.enter_context(intercept(rnn.module, "forward", call))

    def disarm(self) -> None:
        self._stand_ins.close()
        self._batches, self._told = [], None

    def tell(self, told: Told) -> None:
        self._told, self._starts_a_batch = told, True

    def sentences(self, loss_scale: float) -> list[Sentence]:
        batches = [batch for batch in self._batches if batch.counts]
        called = {module for batch in batches for module in batch.capture.tape.calls}
        for rnn in self._selection.recurrent:
            if rnn.module not in called:
                self._say(
                    f"{rnn.name} gave no states at a step: it was not called, or only without "
                    "gradients, as in reentrant checkpointing, or inside compiled code"
                )
        found = [sentence for batch in batches for sentence in self._cut(batch, loss_scale)]
        return found[: self._options.gradlog_sentences]

    def _call(self, module: nn.Module, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_transformed = torch._C._functorch.peek_interpreter_stack() is not None
        if not torch.is_grad_enabled() or is_transformed or torch.jit.is_tracing():
            return plain(*args, **kwargs)
        # Checkpointing repeats a call inside the backward pass, and needs the same graph again.
        if torch._C._current_graph_task_id() != -1:
            return tapped_forward(module, Tape(0, gradients=False), *args, **kwargs)
        batch = self._current_batch(module)
        result = tapped_forward(module, batch.capture.tape, *args, **kwargs)
        batch.modes[module] = module.training
        return result

    def _current_batch(self, module: nn.Module) -> _Batch:
        last = self._batches[-1] if self._batches else None
        if last and not self._starts_a_batch:
            if last.capture.tape.awaits_gradients:
                is_over = bool(last.capture.tape.gradients)
            else:
                is_over = last.gradient_marks != self._gradient_marks()
            if not is_over and last.modes.get(module, module.training) == module.training:
                return last
        # An unfinished batch may yet share a backward pass with the one that `log_batch` began.
        self._batches = [b for b in self._batches if b.counts or (b.told and all(b.modes.values()))]
        limit = self._options.gradlog_sentences
        wanted = limit and max(0, limit - sum(b.size for b in self._batches if b.counts))
        capture = StateCapture(self._selection, wanted)
        self._batches.append(_Batch(capture, self._told, self._gradient_marks()))
        self._told, self._starts_a_batch = None, False
        return self._batches[-1]

    def _gradient_marks(self) -> list[tuple[int, int]]:
        """A frozen RNN sees no backward pass, but the parameters that train do."""
        return [(id(grad), grad._version) for grad in self._parameters.gradients().values()]

    def _cut(self, batch: _Batch, loss_scale: float) -> list[Sentence]:
        tape, told = batch.capture.tape, batch.told
        if tape.sentences == 0:
            return []
        rnns, size = {rnn.module: rnn for rnn in self._selection.recurrent}, batch.size
        for module, calls in list(tape.calls.items()):
            if max(call.batch_size for call in calls) != size:
                self._say(
                    f"{rnns[module].name} gives no states, since its rows are not the batch's"
                )
                del tape.calls[module]
        rows = batch.capture.rows(loss_scale)
        if not rows:
            return []
        self._remove_padding(rows, [rnns[module] for module in tape.calls], tape, told)

        first = next(rows[key] for m in tape.calls for key in rnns[m].keys if key in rows)
        sentences = []
        for index, state in enumerate(first):
            positions = map(str, range(told.lengths[index] if told else len(state)))
            sentence = Sentence(told.tokens[index] if told and told.tokens else list(positions), [])
            batch.capture.give(sentence, {key: own[index] for key, own in rows.items()})
            sentences.append(sentence)
        return sentences

    def _remove_padding(
        self, rows: Rows, called: Sequence[Recurrent], tape: Tape, told: Told | None
    ) -> None:
        """The lengths are those of the first RNN's input. A decoder may run for another time."""
        longest, padded = max(told.lengths) if told else 0, None
        for rnn in called:
            keys = [key for key in rnn.keys if key in rows]
            if not keys or all(call.lengths for call in tape.calls[rnn.module]):
                padded = padded or longest
                continue
            time = max(map(len, rows[keys[0]]))
            padded = padded or (time if time >= longest else None)
            if told and time == padded:
                for key in keys:
                    rows[key] = [row[:n] for row, n in zip(rows[key], told.lengths, strict=False)]
            else:
                self._say(
                    f"every position of {rnn.name} counts, padding too; to leave that out, pack "
                    "its input, or give its lengths to watcher.log_batch"
                )

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.warning("gradlog: %s", message)
