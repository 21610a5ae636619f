"""What goes with OpenNMT's checkpoints: a synced record, the edits' state, and a last one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from ..edits import state_file as saved
from ..measure.statistics import norms
from ..util.messages import logger
from .recorder import Recorder
from ..util.shadow import shadow


class Saving:
    def __init__(self, saver: Any, recorder: Recorder, writes: bool) -> None:
        """`writes` is true on the one rank whose saver writes files."""
        self._saver = saver
        self._recorder = recorder
        self._writes = writes
        self._plain_save, self._plain_remove = saver.save, saver._rm_checkpoint

    @contextmanager
    def attached(self) -> Iterator[None]:
        with shadow(self._saver, save=self._save, _rm_checkpoint=self._remove):
            yield

    def save_last_finite(self, step: int, resumed_from: str | None) -> str:
        """Saves the weights as they are after `step`, and says what became of them."""
        if not self._weights_are_finite():
            return "The weights were already non-finite: resume from an earlier checkpoint"
        path = self._path(step)
        if os.path.realpath(path) != os.path.realpath(resumed_from or ""):
            is_new = not os.path.lexists(path)
            try:
                with shadow(self._saver, keep_checkpoint=-1):
                    self._save(step)
            except (OSError, RuntimeError) as error:  # torch reports a failed write as either.
                if is_new:  # Half a file would pass for the newest checkpoint.
                    with suppress(OSError):
                        self._remove(path)
                return f"{path} could not be written ({error}): resume from an earlier checkpoint"
        return f"The last finite weights are in {path}"

    def _save(self, step: int, *args: Any, **kwargs: Any) -> None:
        saver, recorder = self._saver, self._recorder
        if saver.keep_checkpoint == 0 or step == saver.last_saved_step:
            return
        # Both come first, so that a checkpoint which exists has its record and its state.
        recorder.sync()
        if self._writes:
            beside = saved.beside(self._path(step))
            try:
                saved.save(recorder.edits, beside)
            except (OSError, TypeError) as error:
                logger.warning("gradlog cannot save the edits' state to %s: %s", beside, error)
        spoilt = (
            recorder.options.gradlog_on_nonfinite != "continue" and not self._weights_are_finite()
        )
        if spoilt and self._writes:
            logger.warning(
                "gradlog keeps the earlier checkpoints, since these weights are not finite"
            )
        with shadow(saver, keep_checkpoint=-1) if spoilt else nullcontext():
            self._plain_save(step, *args, **kwargs)

    def _remove(self, path: str) -> None:
        self._plain_remove(path)
        with suppress(OSError):
            saved.beside(path).unlink()

    def _path(self, step: int) -> str:
        return f"{self._saver.base_path}_step_{step}.pt"

    def _weights_are_finite(self) -> bool:
        return not any(norm.nonfinite for norm in norms(self._recorder.parameters.tensors).values())
