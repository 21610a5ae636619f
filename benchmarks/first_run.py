"""A newcomer's first run: 300 steps of a small model, with the three switches at their defaults."""

import os
from collections import Counter
from statistics import median
from unittest.mock import patch

from . import process
from .stopwatch import LOGGER
from .workload import SWITCHES, Workload, print_profile, print_table

STEPS, REPEATS = 300, 3


def measure(workload: Workload) -> None:
    """In CPU time on one thread, after the imports."""
    stock, ours = [], []
    with patch.dict(os.environ, OMP_NUM_THREADS="1"):
        for _ in range(REPEATS):
            stock.append(process.run("stock", workload.config("first-run", train_steps=STEPS)))
            ours.append(
                process.run("ours", workload.config("first-run", train_steps=STEPS, **SWITCHES))
            )
    # Taken within one run, this share does not depend on how fast the machine was just then.
    shares = [run["seconds"][LOGGER] / (run["cpu"] - run["seconds"][LOGGER]) for run in ours]
    rows = {
        "Stock, s": [run["cpu"] for run in stock],
        "Recorded, s": [run["cpu"] for run in ours],
        "Our own work over the rest, %": [100 * share for share in shares],
        "Importing Numba and loading the kernel, s": [run["kernel_load"] for run in ours],
    }
    print_table(
        f"{STEPS} steps of a 64-unit biLSTM",
        ["CPU time", f"Median (range) of {REPEATS}"],
        (
            [name, f"{median(own):.1f} ({min(own):.1f} to {max(own):.1f})"]
            for name, own in rows.items()
        ),
    )
    print_profile(
        "this run", sum((Counter(run["profile"]) for run in ours), Counter()), STEPS * REPEATS
    )
