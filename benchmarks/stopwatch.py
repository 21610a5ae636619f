"""The time that a logger takes for itself inside training steps."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import psutil
import torch

from onmt_gradlog.capture import cells, fused, states, tape
from onmt_gradlog.opennmt import accumulation, sampling
from onmt_gradlog.training.recorder import Recorder

from .peers import Peer

# Where we do our work. What this misses shows in the whole runs.
OWN_WORK = (
    (Recorder, ("begin", "consume", "end")),
    (accumulation.Accumulation, ("__init__", "_record_states", "_backward_done")),
    (sampling.StateSampling, ("start",)),
    (states.StateCapture, ("_saw",)),
    (cells.CellTap, ("_saw",)),
    (fused, ("_lengths",)),
    (tape.Tape, ("_copy", "keep_gradient")),
)


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def background_seconds() -> float:
    """The CPU time of Python's other threads, and of helper processes."""
    others = (t.ident for t in threading.enumerate() if t is not threading.main_thread())
    threads = sum(time.clock_gettime(time.pthread_getcpuclockid(t)) for t in others if t)
    return threads + sum(sum(p.cpu_times()[:2]) for p in psutil.Process().children(recursive=True))


class Stopwatch:
    """Adds up the time inside our functions and some peers', with nested calls counted once."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._running = False

    def lap(self) -> float:
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    @contextmanager
    def attached(self, *peers: Peer) -> Iterator[None]:
        places = [(owner, name) for owner, names in OWN_WORK for name in names]
        with ExitStack() as patches:
            for owner, name in (*places, *(place for peer in peers for place in peer.own_work())):
                patches.enter_context(patch.object(owner, name, self._timed(getattr(owner, name))))
            yield

    def _timed(self, plain: Any) -> Any:
        def timed(*args: Any, **kwargs: Any) -> Any:
            if self._running:
                return plain(*args, **kwargs)
            self._running, start = True, now()
            try:
                return plain(*args, **kwargs)
            finally:
                self._running = False
                self._seconds += now() - start

        return timed
