"""Which ranks name the same run folder, found without a collective call.

Such a call would hang a job in which only rank 0 is watched. So each rank leaves a note in the
job's store, and reads the others' at its first step, by when they have all begun.
"""

import time
from pathlib import Path

from torch import distributed

from ..util.ranks import Ranks

_PATIENCE = 3.0  # Seconds, for a loop whose ranks do not wait for each other.


class Sharing:
    def __init__(self, folder: str) -> None:
        self._job = Ranks.of_this_job()
        self.is_first_rank = self._job.rank == 0
        if self._job.size > 1:
            self._store = distributed.distributed_c10d._get_default_store()
            self._key = f"gradlog/{Path(folder).resolve()}"
            # A script can watch one folder several times, as with one watch per epoch.
            self._turn = self._store.add(f"{self._key}/{self._job.rank}", 1)

    def settle(self) -> tuple[Ranks, bool]:
        """The ranks that decide each step together, and whether this one writes."""
        job, deadline = self._job, time.monotonic() + _PATIENCE
        if job.size == 1:
            return job, True
        while len(present := self._present()) < job.size and time.monotonic() < deadline:
            time.sleep(0.05)
        own = "all" if len(present) == job.size else "some"
        # The first rank to get here speaks for all, so that they cannot disagree.
        if self._store.compare_set(f"{self._key}/verdict-{self._turn}", "", own) == b"all":
            return job, self.is_first_rank
        return Ranks(), present[0] == job.rank

    def _present(self) -> list[int]:
        ranks = range(self._job.size)
        return [rank for rank in ranks if self._store.add(f"{self._key}/{rank}", 0) >= self._turn]
