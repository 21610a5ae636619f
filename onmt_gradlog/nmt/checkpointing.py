"""What goes with a framework's checkpoints: a synced record, the edits' state, and a last one."""

import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import count
from pathlib import Path
from typing import Any

from torch import Tensor

from ..edits import state_file
from ..measure.statistics import norms
from ..measure.values import on_host
from ..store.resuming import Checkpoint
from ..training.recorder import Recorder
from ..util.messages import describe_error, logger
from ..util.shadow import shadow
from .host import Host, Saver

_FINGERPRINT_VALUES = 256


class Checkpointing:
    def __init__(self, host: Host, recorder: Recorder) -> None:
        self._host = host
        self._recorder = recorder
        self._writes = host.ranks.rank == 0
        self._saved: list[Path] = []
        # The step, and the checkpoint, whose weights are known to be the model's own.
        self._latest = recorder.schedule.first_step - 1, host.resumed_from

    @contextmanager
    def attached(self) -> Iterator[None]:
        if (saver := self._host.saver) is None:
            yield
            return
        plain = saver.own.save
        with shadow(saver.own, save=lambda *args, **kw: self._save(saver, plain, *args, **kw)):
            yield

    def continues(self, root: Path) -> bool:
        """Whether the weights that this launch starts from are those of the run in `root`."""
        (step, path), saver = self._latest, self._host.saver
        if path is None:  # A fork has set the step itself.
            return True
        weights = self._recorder.parameters.tensors
        return Checkpoint(
            step,
            {name: list(weight.shape) for name, weight in weights.items()},
            _fingerprint(weight for weight in weights.values() if weight.requires_grad),
            is_named_as_ours=bool(saver and saver.path(step).resolve() == path.resolve()),
        ).continues(root)

    def save_last_finite(self, step: int) -> str:
        """Saves the weights as they are after `step`, and says what became of them."""
        saver = self._host.saver
        # Before any return: in older releases only rank 0 has a saver, and all must take part.
        suffix = self._host.ranks.gather(_free_suffix(saver, step) if saver else "")[0]
        if saver is None:
            return ""
        if not self._weights_are_finite():
            return ". The weights were already non-finite: resume from an earlier checkpoint"
        if self._latest[0] == step and self._latest[1]:
            return f". The last finite weights are in {self._latest[1]}"
        with saver.renamed(suffix), shadow(saver.own, keep_checkpoint=-1, last_saved_step=None):
            path = saver.path(step)
            try:
                # Half a checkpoint would pass for the newest one.
                with saver.all_or_nothing(step) if self._writes else nullcontext():
                    saver.own.save(step)
            except Exception as error:  # Each format's library has an error of its own.
                self._remove_orphans()
                reason = describe_error(error)
                return (
                    f". {path} could not be written ({reason}): resume from an earlier checkpoint"
                )
        return f". The last finite weights are in {path}"

    def _save(
        self,
        saver: Saver,
        plain: Any,
        step: int,
        moving_average: Sequence[Tensor] | None = None,
        **kwargs: Any,
    ) -> None:
        recorder, path = self._recorder, saver.path(step)
        if saver.own.keep_checkpoint == 0 or step == saver.own.last_saved_step:
            return
        # These come first, so that a checkpoint which exists has its record and its state.
        weights = moving_average or recorder.parameters.tensors.values()
        recorder.record.attempt(
            "checkpoints", lambda w: w.write_fingerprint(step, _fingerprint(weights))
        )
        recorder.record.sync()
        if self._writes:
            self._saved.append(path)
            try:
                state_file.save(recorder.edits, state_file.beside(path))
            except (OSError, TypeError) as error:
                logger.warning("gradlog cannot save the edits' state beside %s: %s", path, error)
        guards = recorder.options.gradlog_on_nonfinite != "continue"
        spoilt = guards and not self._weights_are_finite()
        if spoilt and self._writes:
            logger.warning(
                "gradlog keeps the earlier checkpoints, since these weights are not finite"
            )
        with shadow(saver.own, keep_checkpoint=-1) if spoilt else nullcontext():
            plain(step, moving_average=moving_average, **kwargs)
        self._latest = step, None if moving_average else path
        self._remove_orphans()

    def _remove_orphans(self) -> None:
        """The edits' state goes when its checkpoint does."""
        for path in [path for path in self._saved if not path.exists()]:
            self._saved.remove(path)
            with suppress(OSError):
                state_file.beside(path).unlink()

    def _weights_are_finite(self) -> bool:
        return not norms(list(self._recorder.parameters.tensors.values())).nonfinite.any()


def _free_suffix(saver: Saver, step: int) -> str:
    for number in count():
        suffix = f"_stopped{number if number > 1 else ''}" if number else ""
        with saver.renamed(suffix):
            if not os.path.lexists(saver.path(step)):
                break
    return suffix


def _fingerprint(weights: Iterable[Tensor]) -> list[str]:
    """A checksum of some values of each matrix, which no device or saving in fp16 changes."""
    flat = [weight.detach().reshape(-1) for weight in weights if weight.dim() > 1]
    samples = on_host([values[:: len(values) // _FINGERPRINT_VALUES + 1] for values in flat])
    return [f"{zlib.crc32(sample.half().numpy().tobytes()):08x}" for sample in samples]
