"""Sets a recorder up for one trainer, and takes it down again."""

import os
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch import distributed

from .announce import log_size
from ..capture.parameters import Parameters
from ..edits import state_file as saved
from ..errors import NonFiniteGradient, UsageError
from ..util.messages import logger
from ..options import OPEN_ENDED_STEPS, Options
from ..util.ranks import Peers
from .recorder import Recorder
from ..util.shadow import shadow
from ..opennmt import release
from ..capture.seq2seq import GROUPS
from ..opennmt.hazards import refuse_unrecordable
from .quantities.sentences import StateSampling
from .checkpointing import Saving


class Session:
    def __init__(
        self, trainer: Any, options: Options, opt: Namespace, vocabs: Any, train_steps: int
    ) -> None:
        optim, saver = trainer.optim, trainer.model_saver
        refuse_unrecordable(
            tensor_parallel=trainer.n_gpu > 1
            and getattr(trainer, "parallel_mode", None) == "tensor_parallel",
            own_loss_scaling=optim._fp16 not in (None, "amp"),
        )
        self.vocabs = vocabs
        self.peers = Peers()
        if trainer.n_gpu > 1 and distributed.is_initialized():
            local = len(getattr(opt, "gpu_ranks", [0]))
            self.peers = Peers(distributed.get_world_size(), distributed.get_rank(), local)
        self._resumed_from = getattr(opt, "train_from", None)
        self._last_step = (
            train_steps if train_steps > 0 else optim.training_step + OPEN_ENDED_STEPS - 1
        )
        self._size_is_logged = False
        self._undo = ExitStack()

        base = saver.base_path if saver else getattr(opt, "save_model", "model")
        options = options.for_run(train_steps, f"{base}_gradlog")
        with self.peers.failing_together():
            self._prepare(trainer, options, opt)
        with self.peers.failing_together():
            if self.peers.rank == 0:
                self._open(trainer)
        if self.peers.size > 1 and release.ALL_REDUCE_RACES:
            self._wait_for_all_reduce()
        self._saving = Saving(saver, self.recorder, self.peers.rank == 0) if saver else None
        if self._saving:
            self._undo.enter_context(self._saving.attached())

    def _prepare(self, trainer: Any, options: Options, opt: Namespace) -> None:
        """Everything that can be wrong with the options, before the folder is touched."""
        inner, first_step = trainer.optim._optimizer, trainer.optim.training_step
        parameters = Parameters(
            trainer.model, GROUPS, lambda: (p for g in inner.param_groups for p in g["params"])
        )
        problems = []
        self.states: StateSampling | None = None
        try:
            self.recorder = Recorder(options, parameters, first_step, self.peers)
        except UsageError as error:
            problems.append(str(error))
        try:
            if options.log_hidden_states and self.vocabs is None:
                raise UsageError("log_hidden_states: this trainer has no vocabulary to name tokens")
            if options.log_hidden_states and self.peers.rank == 0:
                self.states = StateSampling(trainer, options, opt, self.vocabs)
        except UsageError as error:
            problems.append(str(error))
        if problems:
            raise UsageError(*problems)
        if first_step > 1 and self._resumed_from:
            saved.restore(self.recorder.edits, saved.beside(self._resumed_from))

    def _open(self, trainer: Any) -> None:
        stock_writer = getattr(trainer.report_manager, "tensorboard_writer", None)
        shared = os.path.join(stock_writer.log_dir, "gradlog") if stock_writer else None
        self.recorder.open("train", shared)
        self._undo.callback(self.recorder.close)
        if stock_writer:  # OpenNMT closes it only after a run that ends well.
            self._undo.callback(stock_writer.flush)
        for gap in self.states.gaps if self.states else ():
            logger.info("gradlog: %s", gap)

    def _wait_for_all_reduce(self) -> None:
        """Without this there is no moment at which all the ranks hold the same `grad`."""
        logger.warning("OpenNMT-py %s does not wait for its all-reduce; gradlog does", release.NAME)
        plain = distributed.all_reduce

        def all_reduce(*args: Any, **kwargs: Any) -> Any:
            work = plain(*args, **kwargs)
            if work is not None:
                work.wait()
            return work

        self._undo.enter_context(shadow(distributed, all_reduce=all_reduce))

    def log_size_once(self, batches: Sequence[Any]) -> None:
        """Waits for the first batches, since the size of the states depends on their lengths."""
        recorder, states = self.recorder, self.states
        if recorder.recording and not self._size_is_logged:
            self._size_is_logged = True
            with recorder.failsafe():
                log_size(
                    recorder.options,
                    recorder.parameters,
                    recorder.schedule,
                    self._last_step,
                    len(states.names) if states else 0,
                    states.values_per_sample(batches) if states else 0,
                )

    def stopped(self, error: NonFiniteGradient, step: int) -> NonFiniteGradient:
        """Saves what came before `step`, and returns the error with that news added."""
        if self._saving is None:
            return error
        news = self._saving.save_last_finite(step - 1, self._resumed_from)
        return NonFiniteGradient(f"{error}. {news}")

    def close(self) -> None:
        self._undo.close()
