"""States and gradients of a saved checkpoint: in memory, or streamed into a run folder."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, tee
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor
from tqdm import tqdm

from ..training.announce import about_launch
from ..capture.parameters import Parameters
from ..errors import UsageError
from ..measure.parameters import Reading, gate_norms
from ..measure.states import FlowPool, StatePool
from ..measure.statistics import total_norm
from ..util.messages import logger
from ..options import globs
from ..records.rows import FlowRow, Sentence, StepRow
from ..store.writer import SENTENCES_PER_FILE, RunWriter
from ..util.text import read_lines
from ..opennmt.loading import load_model
from ..capture.seq2seq import GROUPS, is_language_model
from .evaluation import Evaluator, choose_states
from .examples import Example, Text, Tokenizer


@dataclass(frozen=True)
class Trace:
    sentences: list[Sentence]
    gradients: dict[str, Tensor]  # Of the summed loss; empty without targets.
    flow: pd.DataFrame  # As `Run.flow`; empty unless asked for.


def trace(
    checkpoint: str | os.PathLike[str],
    src_lines: Iterable[str],
    tgt_lines: Iterable[str] | None = None,
    *,
    states: str | Sequence[str] | None = None,
    flow: bool = False,
    device: str | torch.device = "cpu",
) -> Trace:
    """Run a checkpoint on some lines in eval mode, and return one sentence for each.

    Without targets this gives the encoder's states. With them it gives every signal and the
    gradient of each parameter. `states` is one or more globs over the signals' names.
    """
    if any(isinstance(lines, str | os.PathLike) for lines in (src_lines, tgt_lines)):
        raise UsageError("trace() takes lists of lines, not one string or a path")
    tracer = _Tracer(os.fspath(checkpoint), tgt_lines is not None, states, flow, device, "states")
    tgt = None if tgt_lines is None else Text("tgt_lines", tgt_lines)
    examples = list(tracer.examples(Text("src_lines", src_lines), tgt))
    sentences = [sentence for window in _windows(examples) for sentence in tracer.run(window)]
    gradients = {name: grad.cpu() for name, grad in tracer.parameters.gradients().items()}
    return Trace(sentences, gradients, pd.DataFrame(tracer.flow.rows(), columns=FlowRow._fields))


def trace_files(
    checkpoint: str,
    src: str,
    tgt: str | None,
    output: str,
    states: Sequence[str] | None,
    flow: bool,
    device: str,
) -> int:
    """Writes a run with one step, holding one window of lines at a time. Returns their number."""
    for path in filter(None, (src, tgt)):
        if Path(path).exists() and not Path(path).is_file():
            raise UsageError(f"{path} must be a file, since it is checked before it is traced")
    tracer = _Tracer(checkpoint, tgt is not None, states, flow, device, "-states")

    def examples() -> Iterator[Example]:
        target = None if tgt is None else Text(tgt, read_lines(tgt))
        return tracer.examples(Text(src, read_lines(src)), target)

    count = sum(1 for _ in examples())  # Every line is checked before anything is written.
    if not count:
        raise UsageError(f"{src} is empty")
    about = about_launch("trace", tracer.parameters, None) | {"checkpoint": checkpoint}
    writer = RunWriter(output, tracer.step, about, key="-output", new_run=True)
    try:
        pool = StatePool()
        with tqdm(total=count, unit="line", desc="tracing") as progress:
            for window in _windows(examples()):
                sentences = tracer.run(window)
                pool.add(sentences)
                writer.write_sentences(tracer.step, "batch", sentences, start=window[0].line - 1)
                progress.update(len(window))
        writer.write_measurement(tracer.step, "state", pool.measurement())
        tracer.write_totals(writer)
    except OSError as error:
        raise UsageError(f"cannot write to {output}: {error.strerror}") from error
    finally:
        writer.close()
    return count


class _Tracer:
    def __init__(
        self,
        checkpoint: str,
        has_targets: bool,
        states: str | Sequence[str] | None,
        flow: bool,
        device: str | torch.device,
        states_key: str,
    ) -> None:
        loaded = load_model(checkpoint, _usable(device))
        self._is_own_target = is_language_model(loaded.model)
        has_targets = has_targets or self._is_own_target
        if flow and not has_targets:
            raise UsageError("gradient flow needs target sentences")
        self._wants_flow = flow
        self._tokenizer = Tokenizer(loaded.opt, loaded.vocabs)
        self._evaluator = Evaluator(loaded.model, loaded.loss, loaded.vocabs, has_targets)
        try:
            wanted = globs(states or ())
        except ValueError as error:
            raise UsageError(f"{states_key}: {error}") from None
        self._names = choose_states(states_key, wanted, self._evaluator.names)
        for gap in self._evaluator.gaps:
            logger.warning(gap)
        self.step = loaded.step
        self.parameters = Parameters(loaded.model, GROUPS)
        self.flow = FlowPool()

    def examples(self, src: Text, tgt: Text | None) -> Iterator[Example]:
        if self._is_own_target:
            src, tgt = (Text(src.name, lines) for lines in tee(src.lines))
        return self._tokenizer.examples(src, tgt)

    def run(self, window: Sequence[Example]) -> list[Sentence]:
        if self._wants_flow:
            self.flow.add(self._evaluator.last_word_gradients(window))
        return self._evaluator.states(window, self._names, into_parameters=True)

    def write_totals(self, writer: RunWriter) -> None:
        totals, parameters = self._evaluator.totals, self.parameters
        row = StepRow(self.step, totals.batches, "accumulated", tokens=totals.tokens, skipped=True)
        if gradients := parameters.gradients():
            reading = Reading.of(gradients, gradients, histograms=True)
            measurement = reading.measurement(parameters.groups, gradients, extras={})
            measurement.scalars += gate_norms(gradients, parameters.gates)
            writer.write_measurement(self.step, "grad", measurement)
            writer.write_tensors(self.step, "grad", gradients)
            row.loss = totals.loss / totals.tokens
            row.grad_norm = total_norm(reading.norms().values())
        if self._wants_flow:
            writer.write_flow(self.step, self.flow.rows())
        writer.write_step(row)
        writer.sync()


def _windows(examples: Iterable[Example]) -> Iterator[list[Example]]:
    remaining = iter(examples)
    while window := list(islice(remaining, SENTENCES_PER_FILE)):
        yield window


def _usable(device: str | torch.device) -> torch.device:
    try:
        return torch.zeros(1, device=device).device
    except (AssertionError, RuntimeError) as error:
        reason = str(error).splitlines()[0]
        raise UsageError(f"the device {device} cannot be used: {reason}") from error
