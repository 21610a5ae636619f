"""Whole runs that take turns on the same cores, a few steps at a time.

The speed of a shared machine can double within seconds. Two runs that are made one after the other
then differ by more than recording costs. Runs that take turns meet the same machine.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

_STEPS_OF_A_TURN = "GRADLOG_BENCHMARK_TURN"
_TURN_IS_OVER = "My turn is over.\n"
# By the chance of its layout, glibc's heap may shrink and grow again at every step. That slows a
# small run by up to a half, with or without us. With these limits it keeps what it has.
_STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(1 << 25)}


def run_in_turns(
    commands: Mapping[str, Sequence[str]], steps_of_a_turn: int, threads: int | None
) -> dict[str, str]:
    """Returns the last line that each command has printed. Each must use `taking_turns`."""
    variables = os.environ | _STEADY_HEAP | {_STEPS_OF_A_TURN: str(steps_of_a_turn)}
    if threads:
        variables["OMP_NUM_THREADS"] = str(threads)
    last_lines = {}
    with ExitStack() as stack:
        logs = {name: stack.enter_context(tempfile.TemporaryFile("w+")) for name in commands}
        waiting = {}
        for name, command in commands.items():
            pipe = subprocess.PIPE
            started = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=logs[name], env=variables, text=True
            )
            waiting[name] = stack.enter_context(started)
        for process in waiting.values():  # No clock starts until all have made their imports.
            _wait_for(process)
        while waiting:
            for name, process in list(waiting.items()):
                if process.poll() is None:
                    print(file=process.stdin, flush=True)
                if (line := _wait_for(process)) != _TURN_IS_OVER:
                    logs[name].seek(0)
                    log = logs[name].read()
                    if waiting.pop(name).wait() or "stopped recording" in log:
                        sys.exit(log)
                    last_lines[name] = line
    return last_lines


def _wait_for(process: "subprocess.Popen[str]") -> str:
    """Reads until its turn is over or it ends, and returns the last line."""
    assert process.stdout is not None
    line = ""
    for line in process.stdout:
        if line == _TURN_IS_OVER:
            break
    return line


@contextmanager
def taking_turns() -> Iterator[list[float]]:
    """For the measured process. The list gets the seconds of each wait after the first."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    waits: list[float] = []
    if _STEPS_OF_A_TURN not in os.environ:
        yield waits
        return
    if hasattr(os, "sched_setaffinity"):  # One core of a virtual machine may be the slower.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: torch.get_num_threads()])
    steps_of_a_turn, steps = int(os.environ[_STEPS_OF_A_TURN]), itertools.count(1)

    def after_step(*_: object) -> None:
        if next(steps) % steps_of_a_turn == 0:
            waits.append(_give_way())

    _give_way()
    with register_optimizer_step_post_hook(after_step):
        yield waits


def _give_way() -> float:
    start = time.perf_counter()
    print(_TURN_IS_OVER, end="", flush=True)
    if not sys.stdin.readline():
        sys.exit("The benchmark has ended.")
    return time.perf_counter() - start
