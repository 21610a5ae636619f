"""Peak memory beside stock's, and whether it grows."""

import random
import shutil
from pathlib import Path

from scripts import dates

from . import process
from .tables import publish_table
from .workload import OURS, SWITCHES, TITLES, Workload

STEPS = 3
_CASES = {
    "defaults": "`log_all`, whose first step records everything",
    "statistics": "Gradient and update statistics",
    "histograms": "Gradient statistics and histograms",
    "states": "States",
}


def compare(workload: Workload, model: str) -> None:
    runs = {
        case: process.run_case(workload, model, case, train_steps=STEPS)
        for case in ("stock", *OURS)
    }
    stock = runs.pop("stock")
    rows = [["Stock", f"{stock['peaks'][-1]:,.0f}"]]
    rows.append(["Of that, the parameters", f"{stock['parameter_megabytes']:.0f}"])
    for case, run in runs.items():
        rows.append([_CASES[case], f"{run['peaks'][-1] - stock['peaks'][-1]:+.0f}"])
    header = ["Peak memory, MB", f"{TITLES[model]}, `{workload.corpus}`"]
    publish_table(f"{STEPS} steps", header, rows)


def growth(workload: Workload) -> None:
    """On the demo's corpus, whose short steps leave a leak nowhere to hide."""
    folder, seeded = workload.folder / "dates", random.Random(0)
    pairs = [dates.pair(seeded) for _ in range(10_000)]
    dates.write(folder, "all", pairs)
    dates.write(folder, "few", pairs[:300])
    dates.write(folder, "some", pairs[:3000])
    small = Workload(folder, folder / "src-all.txt", folder / "tgt-all.txt", workload.gpu)
    edits = [{"use": "scale", "options": {"factor": 1}, "history": 5}]
    keys = {**SWITCHES, "gradlog_every": 1, "gradlog_state_every": 10, "gradlog_edits": edits}
    config = small.config(
        "small-lstm",
        train_steps=1000,
        batch_size=8,
        save_checkpoint_steps=125,
        keep_checkpoint=-1,
        **keys,
    )
    peaks = process.run("ours", config)["peaks"]
    rows = [["Training, 100 and 1,000 steps", f"{peaks[99]:.0f}", f"{peaks[-1]:.0f}"]]

    checkpoints = sorted(config.parent.glob("model_step_*.pt"))
    last = config.parent / "model_step_1000.pt"

    def traced(name: str, *models: Path) -> str:
        files = ["-src", folder / f"src-{name}.txt", "-tgt", folder / f"tgt-{name}.txt"]
        result = process.run(
            "trace",
            "-model",
            *models,
            *files,
            "-attribute",
            "saliency",
            "-output",
            folder / "traced",
        )
        shutil.rmtree(folder / "traced")
        return f"{result['peaks'][0]:.0f}"

    rows.append(
        ["`trace` with saliency, 300 and 3,000 lines", traced("few", last), traced("some", last)]
    )
    rows.append(
        ["The same on 300 lines, 1 and 8 checkpoints", rows[-1][1], traced("few", *checkpoints)]
    )

    rows.append(["`score`, 10,000 and 100,000 lines"])
    dates.write(folder, "many", pairs * 10)
    for name in ("all", "many"):
        files = ["-src", folder / f"src-{name}.txt", "-tgt", folder / f"tgt-{name}.txt"]
        peaks = process.run("score", "-model", last, *files, "-output", folder / "scores.tsv")[
            "peaks"
        ]
        rows[-1].append(f"{peaks[0]:.0f}")
    publish_table("small-lstm", ["Growth of the peak, MB", "Short", "Long"], rows)
