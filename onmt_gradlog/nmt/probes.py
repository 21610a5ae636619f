"""The states of fixed sentences, in eval mode, and the gradient's flow through them."""

import time
from collections.abc import Sequence

from ..analysis.adapter_protocol import Adapter, Example
from ..analysis.evaluation import Evaluator
from ..analysis.examples import Corpus, InPieces, Text, Tokenizer, windows
from ..datatypes.states import StateKey
from ..errors import UsageError
from ..measure.state_pools import FlowPool, StatePool
from ..options import Options
from ..store.writer import RunWriter
from ..training.quantity import Quantity, Sample
from ..util.messages import format_duration, logger

_WINDOW = 32  # Sentences whose states are in memory together.


class Probes(Quantity):
    name = "probes"

    def __init__(
        self, adapter: Adapter, options: Options, keys: Sequence[StateKey], samples: int
    ) -> None:
        """`samples` is how often they will run, for a forecast of their time."""
        src, tgt = options.gradlog_probe_src, options.gradlog_probe_tgt
        self._has_targets = bool(tgt) or adapter.is_language_model
        offered = adapter.layout.offered(heads=True, has_targets=self._has_targets)
        keys = [key for key in keys if key in offered]
        try:
            self.examples = _examples(adapter, Corpus(Text(src), Text(tgt) if tgt else None))
            if not any(example.src for example in self.examples):
                raise UsageError(f"{src} has no sentence")
            if not keys:
                raise UsageError("the chosen gradlog_states need gradlog_probe_tgt")
        except UsageError as error:
            named = "gradlog_probe_src" + (", gradlog_probe_tgt" if tgt else "")
            raise UsageError(f"{named}: {error}") from error
        self._model = adapter.model
        self._evaluator = Evaluator(adapter, keys, self._has_targets)
        self._unforecast = samples

    def is_due(self, sample: Sample) -> bool:
        return sample.due.states

    def on_gradients(self, sample: Sample, writer: RunWriter) -> None:
        step, start = sample.row.step, time.perf_counter()
        pool, flow = StatePool(next(self._model.parameters()).device), FlowPool()
        for window in windows(self.examples, _WINDOW):
            if self._has_targets:
                flow.add(self._evaluator.last_word_gradients(window))
            sentences = self._evaluator.states(window)
            pool.add(sentences)
            writer.write_sentences(step, "probe", sentences, start=window[0].line - 1)
        writer.write_measurement(step, "probe", pool.measurement())
        writer.write_flow(step, flow.rows())
        if self._unforecast:
            seconds = time.perf_counter() - start
            logger.info(
                "gradlog's %s probe lines took %s, which makes about %s over %s samples",
                f"{len(self.examples):,}",
                format_duration(seconds),
                format_duration(seconds * self._unforecast),
                f"{self._unforecast:,}",
            )
            self._unforecast = 0


def _examples(adapter: Adapter, corpus: Corpus) -> list[Example]:
    try:
        return list(Tokenizer(adapter, corpus).examples())
    except InPieces:
        logger.warning("gradlog takes the probes as they are, since they are already in pieces")
        return list(Tokenizer(adapter, corpus, tokenized=True).examples())
