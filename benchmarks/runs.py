"""Whole runs, each in its own process: a check that the stopwatch misses nothing."""

from collections import defaultdict
from statistics import mean, median

from . import process
from .peers import PEERS
from .workload import OURS, Workload, print_table

# What a logger does hardly depends on the batch, and a short step lets it show above the noise.
BATCH_SIZE = 4
STEPS, WARM_UP, REPEATS = 24, 4, 4


def measure(workload: Workload, model: str) -> None:
    cases = ["stock", *OURS, *PEERS]
    whole: dict[str, list[float]] = defaultdict(list)
    own: dict[str, list[float]] = defaultdict(list)
    for repeat in range(REPEATS):
        for case in cases[:: -1 if repeat % 2 else 1]:  # So that a drift in speed cancels.
            run = process.run_case(workload, model, case, train_steps=STEPS, batch_size=BATCH_SIZE)
            whole[case].append(1000 * mean(run["whole"][WARM_UP:]))
            own[case].append(1000 * mean(run["own"][WARM_UP:]))

    print_table(
        f"{model}: ms per step in {REPEATS} whole runs of {STEPS} steps of {BATCH_SIZE} sentences",
        ["Case", "Whole step: median (range)", "Less stock's", "Own work"],
        (
            [
                case,
                f"{median(steps):.0f} ({min(steps):.0f} to {max(steps):.0f})",
                f"{median(steps) - median(whole['stock']):.0f}",
                f"{median(own[case]):.0f}",
            ]
            for case, steps in whole.items()
        ),
    )
