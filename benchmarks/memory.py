"""Peak memory beside stock's, and whether it grows."""

import itertools
import random
import shutil
from typing import Any

from scripts import dates

from . import process
from .peers import PEERS
from .workload import OURS, SWITCHES, Workload, print_table

STEPS = 6


def compare(workload: Workload, model: str) -> None:
    runs = {
        case: process.run_case(workload, model, case, train_steps=STEPS)
        for case in ("stock", *OURS, *PEERS)
    }
    stock = runs.pop("stock")
    print_table(
        f"{model}: in {STEPS} steps stock peaks at {stock['peaks'][-1]:,.0f} MB; "
        f"the parameters take {stock['parameter_megabytes']:.0f} MB",
        ["Case", "Peak over stock's, MB"],
        ([case, f"{run['peaks'][-1] - stock['peaks'][-1]:+.0f}"] for case, run in runs.items()),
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
