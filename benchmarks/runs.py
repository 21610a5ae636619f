"""Whole runs: their time, their peak memory, and whether memory grows."""

import itertools
import random
import shutil
from statistics import mean
from typing import Any

from scripts import dates

from . import process
from .peers import PEERS
from .workload import OURS, SWITCHES, Workload, print_table

STEPS, REPEATS = 6, 2


def compare(workload: Workload, model: str) -> None:
    cases = ["stock", *OURS, *PEERS]
    results: dict[str, list[dict]] = {case: [] for case in cases}
    for repeat in range(REPEATS):
        for case in cases[:: -1 if repeat % 2 else 1]:  # So that a drift in speed cancels.
            config = workload.config(model, train_steps=STEPS, **OURS.get(case, {}))
            results[case].append(process.run("ours" if case in OURS else case, config))
            shutil.rmtree(config.parent)

    stock_peak = mean(run["peaks"][-1] for run in results["stock"])
    size = results["stock"][0]["parameter_megabytes"]
    print_table(
        f"{model}: whole runs of {STEPS} steps; the parameters take {size:.0f} MB",
        ["Case", "Seconds, each run", "Peak MB, each run", "Mean peak over stock's, MB"],
        (
            [
                case,
                ", ".join(f"{run['seconds']:.1f}" for run in runs),
                ", ".join(f"{run['peaks'][-1]:,.0f}" for run in runs),
                f"{mean(run['peaks'][-1] for run in runs) - stock_peak:+.0f}",
            ]
            for case, runs in results.items()
        ),
    )


def growth(workload: Workload) -> None:
    """On the demo's corpus, whose short steps leave a leak nowhere to hide."""
    folder, seeded = workload.folder / "dates", random.Random(0)
    pairs = [dates.pair(seeded) for _ in range(10_000)]
    dates.write(folder, "all", pairs)
    dates.write(folder, "few", pairs[:1000])
    small = Workload(folder, folder / "src-all.txt", folder / "tgt-all.txt", workload.gpu)
    edits = [{"use": "scale", "options": {"factor": 1}, "history": 5}]
    keys = {**SWITCHES, "gradlog_every": 1, "gradlog_state_every": 10, "gradlog_edits": edits}
    config = small.config("small-lstm", train_steps=2000, keep_checkpoint=1, **keys)
    peaks = process.run("ours", config)["peaks"]
    rows = [["Training, 200 and 2,000 steps", f"{peaks[199]:.0f}", f"{peaks[-1]:.0f}"]]

    rows.append(["trace with targets, 1,000 and 10,000 lines"])
    for name in ("few", "all"):
        flags: dict[str, Any] = {
            "-model": config.parent / "model_step_2000.pt",
            "-src": folder / f"src-{name}.txt",
            "-tgt": folder / f"tgt-{name}.txt",
            "-output": folder / "traced",
        }
        peaks = process.run("trace", *itertools.chain(*flags.items()))["peaks"]
        rows[-1].append(f"{peaks[0]:.0f}")
        shutil.rmtree(folder / "traced")
    print_table("small-lstm: peak memory", ["Case", "Short, MB", "Long, MB"], rows)
