"""Sets a recorder up for one trainer, and takes it down again."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property
from typing import Any

from ..analysis.adapter_protocol import Adapter
from ..analysis.evaluation import choose_states
from ..capture.parameters import Parameters
from ..capture.state_capture import Selection
from ..datatypes.states import Sentence
from ..diagnose.parameter_rules import hidden_layers, not_optimized, unheld
from ..edits import state_file
from ..errors import UsageError
from ..options import OPEN_ENDED_STEPS, Options
from ..training.forecast import log_size
from ..training.recorder import Recorder
from ..util.messages import describe_error, logger
from .accumulation import Accumulation
from .checkpointing import Checkpointing
from .host import Host
from .probes import Probes


class Session:
    def __init__(self, host: Host, options: Options, train_steps: int) -> None:
        self.host = host
        self.selection: Selection | None = None
        self.undo = ExitStack()
        self._probes: Probes | None = None
        first_step = host.optim.training_step
        self._last_step = train_steps if train_steps > 0 else first_step + OPEN_ENDED_STEPS - 1
        with host.ranks.failing_together():
            self._prepare(options.for_run(train_steps, host.default_folder), first_step)
        self.checkpointing = Checkpointing(host, self.recorder)
        with host.ranks.failing_together():
            if host.ranks.rank == 0:
                self._open()
        self.undo.enter_context(self.checkpointing.attached())

    def accumulating(
        self, batches: Sequence[Any], normalization: float, stats: Any, accum_count: int
    ) -> AbstractContextManager[None]:
        """The trainer's own work on these batches belongs inside. `stats` is what it updates."""
        site = "batch" if accum_count == 1 else "accumulated"
        return Accumulation(self, batches, normalization, stats, site).attached()

    def validated(self, step: int, stats: Any) -> None:
        if stats is not None and self.host.tokens(stats):
            metrics = {"accuracy": stats.accuracy(), "perplexity": stats.ppl()}
            metrics |= getattr(stats, "computed_metrics", None) or {}
            self.recorder.validated(step, {name: float(value) for name, value in metrics.items()})

    def close(self) -> None:
        self.undo.close()

    @cached_property
    def adapter(self) -> Adapter | None:
        """None for a fork's model that we cannot make out, which then has no replay."""
        try:
            return self.host.adapter()
        except Exception as error:
            if self.recorder.options.log_hidden_states:
                raise UsageError(f"log_hidden_states: {describe_error(error)}") from error
            logger.info("gradlog cannot replay this model's steps (%s)", describe_error(error))
            return None

    def log_size(self, sentences: Sequence[Sentence]) -> None:
        """Waits for the first batch, since the size of the states depends on its lengths."""
        recorder, states, values = self.recorder, 0, 0.0
        if self.selection and sentences:
            limit = recorder.options.gradlog_sentences or len(sentences)
            tokens = sum(len(s.src) + len(s.tgt) for s in sentences) * min(
                1, limit / len(sentences)
            )
            tokens += (
                sum(len(e.src) + len(e.tgt) for e in self._probes.examples) if self._probes else 0
            )
            matrices = (p for p in self.host.model.generator.parameters() if p.dim() == 2)  # type: ignore[union-attr]
            keys, units = self.selection.keys.values(), next(matrices).shape[1]
            length = max(len(sentence.src) for sentence in sentences)
            # Each name covers one side, and two directions share the units between them.
            widths = sum(units if k.columns == "units" else length for k in keys if not k.reverse)
            states, values = len(keys), tokens / 2 * widths
        options, schedule = recorder.options, recorder.schedule
        log_size(options, recorder.chosen, schedule, self._last_step, states, int(values))

    def _prepare(self, options: Options, first_step: int) -> None:
        """Everything that can be wrong with the options, before the folder is touched."""
        host = self.host
        parameters = Parameters(host.model, lambda: host.groups, host.optim._optimizer)
        self.recorder = Recorder(
            options, parameters, host.source, first_step, host.ranks, host.never_used
        )
        if options.log_hidden_states and host.ranks.rank == 0 and self.adapter:
            layout, heads = self.adapter.layout, options.gradlog_heads
            withheld = {"gradlog_heads": layout.offered(heads=True)}
            keys = choose_states(
                "gradlog_states", options.gradlog_states, layout.offered(heads), withheld
            )
            self.selection = Selection(layout, keys) if host.sees_states else None
            if options.gradlog_probe_src:
                samples = self.recorder.schedule.count(options.gradlog_state_every, self._last_step)
                self._probes = Probes(self.adapter, options, keys, samples)
            if heads and not layout.attentions:
                logger.warning("gradlog_heads has no effect without multi-head attention")
            for gap in layout.gaps:
                logger.info("gradlog: %s", gap)
        if first_step > 1 and host.resumed_from:
            state_file.restore(self.recorder.edits, state_file.beside(host.resumed_from))

    def _open(self) -> None:
        recorder, more = self.recorder, [self._probes] if self._probes else []
        recorder.open(self.checkpointing.continues, self.host.tensorboard_dir, more)
        self.undo.callback(recorder.close)
        first_step = recorder.schedule.first_step
        recorder.record.report(hidden_layers(first_step, recorder.parameters.hidden()))
        recorder.record.report(
            not_optimized(recorder.schedule.first_step, unheld(recorder.parameters))
        )
        for gap in self.host.gaps:
            logger.info("gradlog: %s", gap)
