"""The time that a user waits: whole runs with and without recording, in alternating order.

The speed of a shared machine drifts. So each round runs stock and the recorded cases one after the
other, and the next round runs them in the opposite order. Only runs of one round are compared.
"""

import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import mean, median, stdev
from typing import Any

from onmt_gradlog.store.folder import own_size

from . import process
from .stopwatch import LOGGER
from .workload import SWITCHES, Workload, print_profile, print_table

Result = dict[str, Any]
SMALL_STEPS, WATCHED_STEPS, DISK_STEPS = 300, 1000, 350
DEFAULT_STEPS, HISTOGRAM_STEPS = 100, 40


def small_models(workload: Workload, rounds: int) -> None:
    """The worst case: statistics at every step of a model whose steps are short."""

    def train(case: str) -> Result:
        keys = {} if case == "stock" else SWITCHES
        return process.run(case, workload.config("first-run", train_steps=SMALL_STEPS, **keys))

    def loop(case: str) -> Result:
        return process.run("loop", case, workload.folder / "loop", WATCHED_STEPS)

    for title, run, steps in (
        ("a 64-unit biLSTM", train, SMALL_STEPS),
        ("a 2×64 LSTM under `watch`", loop, WATCHED_STEPS),
    ):
        profiled = run("profiled")
        _compare(f"{steps} steps of {title}, with the three switches", run, ["ours"], rounds)
        ours = profiled["seconds"][LOGGER]
        share = ours / (profiled["cpu"] - ours)
        print(f"\nThe time attributed to our code is {share:.0%} of the rest.")
        print(f"Loading the kernel takes {profiled['kernel_load']:.1f} s, once per process.")
        print_profile("this run", Counter(profiled["profile"]), steps)


def default_model(workload: Workload, model: str, rounds: int) -> None:
    for steps, cases in (
        (DEFAULT_STEPS, ["defaults"]),
        (HISTOGRAM_STEPS, ["histograms", "wandb.watch"]),
    ):

        def run(case: str, steps: int = steps) -> Result:
            return process.run_case(workload, model, case, train_steps=steps)

        _compare(f"{steps} steps of the {model}", run, cases, rounds)


def disk(workload: Workload) -> None:
    config = workload.config("small-transformer", train_steps=DISK_STEPS, **SWITCHES)
    process.run("ours", config)
    root = config.parent / "model_gradlog"
    rows = [["The whole folder", f"{own_size(root) / 1e6:.1f}"]]
    for pattern in ("tensorboard/*", "*/histograms/*", "*/sentences/*", "*/*.tsv"):
        size = sum(path.stat().st_size for path in root.glob(pattern))
        rows.append([f"`{pattern}`", f"{size / 1e6:.1f}"])
    print_table(f"{DISK_STEPS} steps of a 2×48 Transformer", ["Files", "MB"], rows)
    shutil.rmtree(config.parent)


def _compare(title: str, run: Callable[[str], Result], cases: Sequence[str], rounds: int) -> None:
    seconds: dict[str, list[float]] = {case: [] for case in ("stock", *cases)}
    order = list(seconds)
    for _ in range(rounds):
        for case in order:
            seconds[case].append(run(case)["wall"])
        order.reverse()
    stock = seconds.pop("stock")
    rows = []
    for case, recorded in seconds.items():
        added = [100 * (ours / theirs - 1) for ours, theirs in zip(recorded, stock, strict=True)]
        is_clear = abs(mean(added)) > 2 * stdev(added) / rounds**0.5
        spread = f"{median(added):.1f} ({min(added):.1f} to {max(added):.1f})"
        rows.append([case, spread, "no" if is_clear else "yes"])
    print_table(
        f"{title}. Stock takes {median(stock):.1f} s ({min(stock):.1f} to {max(stock):.1f})",
        ["Case", f"Added time, %: median (range) of {rounds}", "Under the noise?"],
        rows,
    )
