"""The states of a training run: of the step's own sentences, and of the probe sentences."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from ...capture.sentences import StateCapture
from ...errors import UsageError
from ...measure.states import FlowPool
from ...options import Options
from ..recorder import Recorder
from ...util.text import read_lines
from ...opennmt import release
from ...capture.seq2seq import describe, is_language_model
from ...analysis.evaluation import Evaluator, choose_states
from ...analysis.examples import Example, Text, Tokenizer
from ...opennmt.adapter import Words


class StateSampling:
    def __init__(self, trainer: Any, options: Options, opt: Namespace, vocabs: Any) -> None:
        model = trainer.model
        self._limit = options.gradlog_sentences
        self._words = Words(model, vocabs)
        self._layout = describe(model)
        self.gaps = self._layout.gaps
        self.names = choose_states("gradlog_states", options.gradlog_states, self._layout.names())
        self._units = next(p for p in model.generator.parameters() if p.dim() == 2).shape[1]

        src, tgt = options.gradlog_probe_src, options.gradlog_probe_tgt
        tgt = src if is_language_model(model) else tgt
        self._has_flow = bool(tgt)
        self._evaluator = Evaluator(model, trainer.train_loss, vocabs, has_targets=bool(tgt))
        self._probe_names = [name for name in self.names if name in self._evaluator.names]
        self._probes: list[Example] = []
        if src:
            try:
                target = Text(tgt, read_lines(tgt)) if tgt else None
                self._probes += Tokenizer(opt, vocabs).examples(Text(src, read_lines(src)), target)
                if not any(probe.src for probe in self._probes):
                    raise UsageError(f"{src} has no sentence")
                if not self._probe_names:
                    raise UsageError("the chosen gradlog_states need gradlog_probe_tgt")
            except UsageError as error:
                keys = "gradlog_probe_src" + (", gradlog_probe_tgt" if tgt else "")
                raise UsageError(f"{keys}: {error}") from error

    def start(self, model_args: Sequence[Any], taken: int) -> StateCapture | None:
        """A capture for one forward pass, unless the `taken` sentences of the step are enough."""
        if self._limit is not None and taken >= self._limit:
            return None
        src, tgt, lengths = model_args[:3]
        wanted = None if self._limit is None else self._limit - taken
        sentences = self._words.sentences(src, tgt, lengths, wanted)
        return StateCapture(self._layout, self.names, sentences, self._words.target_length(tgt))

    def record_probes(self, step: int, recorder: Recorder) -> None:
        if self._probes:
            flow = FlowPool()
            if self._has_flow:
                flow.add(self._evaluator.last_word_gradients(self._probes))
            sentences = self._evaluator.states(self._probes, self._probe_names)
            recorder.add_sentences(step, "probe", sentences, flow.rows())

    def values_per_sample(self, batches: Sequence[Any]) -> int:
        """Roughly, if these batches are typical."""
        seen = [s for batch in batches for s in self._words.sentences(*release.model_inputs(batch))]
        tokens = sum(len(s.src) + len(s.tgt) for s in seen) / len(seen)
        tokens *= min(len(seen), self._limit or len(seen))
        tokens += sum(len(probe.src) + len(probe.tgt) for probe in self._probes)
        # Each name covers one side, and two directions share the units between them.
        widths = sum("_reverse" not in name for name in self.names) * self._units
        return int(tokens / 2 * widths)
