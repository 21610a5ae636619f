"""A newcomer's first run: 300 steps of a small model, with the three switches at their defaults."""

import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from statistics import median
from unittest.mock import patch

from . import process
from .stopwatch import LOGGER
from .workload import SWITCHES, Workload, print_profile, print_table

STEPS, REPEATS = 300, 5


def measure(workload: Workload) -> None:
    """In CPU time on one thread, after the imports."""

    def run(case: str) -> dict:
        keys = {} if case == "stock" else SWITCHES
        return process.run(case, workload.config("first-run", train_steps=STEPS, **keys))

    # A shared machine's speed drifts. Two runs that take turns on one core meet the same drift.
    with _one_core(), ThreadPoolExecutor() as pool:
        profiled = run("profiled")
        pairs = [list(pool.map(run, ["stock", "ours"])) for _ in range(REPEATS)]
    rows = {
        "Stock, s": [stock["cpu"] for stock, _ in pairs],
        "Recorded, s": [ours["cpu"] for _, ours in pairs],
        "Added, %": [100 * (ours["cpu"] / stock["cpu"] - 1) for stock, ours in pairs],
        "Importing Numba and loading the kernel, s": [ours["kernel_load"] for _, ours in pairs],
    }
    print_table(
        f"{STEPS} steps of a 64-unit biLSTM",
        ["CPU time", f"Median (range) of {REPEATS}"],
        (
            [name, f"{median(own):.1f} ({min(own):.1f} to {max(own):.1f})"]
            for name, own in rows.items()
        ),
    )
    own = profiled["seconds"][LOGGER]
    print(f"\nBy the stopwatch, our own work is {own / (profiled['cpu'] - own):.0%} of the rest")
    print_profile("this run", Counter(profiled["profile"]), STEPS)


@contextmanager
def _one_core() -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        with patch.dict(os.environ, OMP_NUM_THREADS="1"):
            yield
    finally:
        os.sched_setaffinity(0, cores)
