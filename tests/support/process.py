"""Real processes that start fast: forks of the test process, which has done the imports."""

import gc
import itertools
import logging
import os
import signal
import sys
import traceback
import warnings
from dataclasses import dataclass
from functools import partial

import torch
from torch import distributed

_numbers = itertools.count()


@dataclass
class Result:
    code: int
    log: str

    def lines(self, containing):
        return [line for line in self.log.splitlines() if containing in line]


class Process:
    def __init__(self, function, folder):
        self.log_path = folder / f"process-{next(_numbers)}.log"
        self.log_path.touch()
        self.pid = os.fork()
        if self.pid == 0:
            os._exit(self._run(function, folder))

    def _run(self, function, folder):
        try:
            gc.freeze()  # Or each collection would walk, and so copy, all the parent's objects.
            signal.alarm(300)  # A hang fails its test instead of blocking the suite.
            os.chdir(folder)
            log = os.open(self.log_path, os.O_WRONLY | os.O_APPEND)
            os.dup2(log, 1)
            os.dup2(log, 2)
            sys.stdout = sys.stderr = os.fdopen(log, "w", buffering=1, encoding="utf-8")
            warnings.resetwarnings()
            warnings.simplefilter("ignore", FutureWarning)
            warnings.simplefilter("ignore", DeprecationWarning)
            warnings.simplefilter("ignore", ResourceWarning)
            warnings._showwarnmsg_impl = lambda m: print(warnings._formatwarnmsg(m))
            function()
        except SystemExit as stop:
            return stop.code or 0
        except BaseException:
            traceback.print_exc()
            return 1
        return 0

    def wait(self, expect=0):
        """With `expect=None`, any exit code will do."""
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        result = Result(code, self.log_path.read_text(encoding="utf-8"))
        assert expect in (None, code), result.log[-6000:]
        if expect in (2, 3):
            assert "Traceback" not in result.log, result.log[-6000:]
        return result


def on_ranks(function, folder, ranks=1):
    """Returns what `function()` gives in each of some forks. Several form a gloo job."""

    def run(rank):
        logging.basicConfig(force=True)  # In place of pytest's handlers.
        if ranks > 1:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
            os.environ.update(LOCAL_WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1")
            distributed.init_process_group("gloo", f"file://{place}", rank=rank, world_size=ranks)
        torch.save(function(), f"{place}.{rank}")

    place = folder / f"job-{next(_numbers)}"
    processes = [Process(partial(run, rank), folder) for rank in range(ranks)]
    logs = [process.wait() for process in processes]
    return [torch.load(f"{place}.{rank}", weights_only=False) for rank in range(ranks)], logs[0]
