"""The folder of a 100,000-step run at the defaults: its size, and the time to read it.

Such a run has 100 samples of everything, so 100 real steps are recorded in full. The real
writer then lays those samples out at the default intervals.
"""

import itertools
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import cast

import numpy as np
import pandas as pd

from onmt_gradlog import open_run
from onmt_gradlog.datatypes.histograms import Histograms
from onmt_gradlog.datatypes.lines import Lines
from onmt_gradlog.datatypes.measurements import (
    DOCUMENTED_KINDS,
    PARAMETER_KINDS,
    Measurement,
)
from onmt_gradlog.datatypes.outputs import SentenceStates
from onmt_gradlog.datatypes.rows import StepRow
from onmt_gradlog.datatypes.states import Origin
from onmt_gradlog.store import histogram_files
from onmt_gradlog.store.reader import Run
from onmt_gradlog.store.tensor_files import opened
from onmt_gradlog.store.writer import RunWriter
from onmt_gradlog.util.messages import format_bytes

from . import process
from .workload import SWITCHES, Workload, print_table

SAMPLES = 100


def measure(workload: Workload, model: str) -> None:
    intervals = {f"gradlog_{name}every": 1 for name in ("", "histogram_", "state_")}
    # A sample holds 4 sentences whatever the batch, and small batches are quicker.
    config = workload.config(model, train_steps=SAMPLES, batch_size=4, **SWITCHES, **intervals)
    process.run("ours", config)
    samples = open_run(config.parent / "model_gradlog")
    long, several = config.parent / "long", config.parent / "several.html"
    _stretch(samples, long, 100_000)
    copies = [shutil.copytree(long, f"{long}-{n}", copy_function=os.link) for n in range(5)]
    for number, copy in enumerate(copies):  # As five experiments, and not five seeds of one.
        about = next(Path(copy).glob("*/launch.json"))
        about.unlink()
        about.write_text(json.dumps(samples.info | {"config": {"learning_rate": number}}))

    def command(*arguments: str | Path) -> Callable[[], object]:
        words = [sys.executable, "-c", "from onmt_gradlog.cli.main import main; main()", *arguments]
        return lambda: subprocess.run(words, check=True, capture_output=True)

    size = sum(path.stat().st_size for path in long.rglob("*") if path.is_file())
    timed = {
        "Gradient norms of 100,000 steps": lambda: open_run(long).scalars(kind="grad", stat="norm"),
        "`onmt-gradlog --help`": command("--help"),
        "`onmt-gradlog show`": command("show", long),
        "`onmt-gradlog report`": command("report", long),
        "The report of five such runs": command("report", *copies, "-output", several),
    }
    rows = [["Disk, with TensorBoard's events", format_bytes(size)]]
    rows += [[name, _seconds(action)] for name, action in timed.items()]
    rows.append(["The report's size", format_bytes((long / "report.html").stat().st_size)])
    rows.append(["That of five", format_bytes(several.stat().st_size)])
    for name, run in (("100", samples.path), ("100,000", long)):
        exported = process.run("export", run, "-format", "csv", "-output", f"{run}-csv")
        rows.append(
            [f"Peak memory of a CSV export of {name} steps", f"{exported['peaks'][0]:.0f} MB"]
        )
    print_table(f"{model}: a 100,000-step run's folder", ["What", "Median (range) of 3"], rows)


def _seconds(action: Callable[[], object]) -> str:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return f"{median(times):.2f} s ({min(times):.2f} to {max(times):.2f})"


def _stretch(samples: Run, path: Path, steps: int) -> None:
    scalars = pd.concat([samples.scalars(), samples.scalars(level="layer")])
    measurements = {}
    for (sample, kind), long in scalars.groupby(["step", "kind"]):
        wide = long.pivot(index=["level", "name"], columns="stat", values="value")
        measurements[sample, kind] = Measurement(
            DOCUMENTED_KINDS[kind], tuple(wide.index), {s: wide[s].to_numpy() for s in wide}
        )
    rows = itertools.cycle(samples.steps().itertuples(index=False))
    lines = np.random.default_rng(0).integers(1, 5_000_000, (SAMPLES, 64)).tolist()

    writer = RunWriter(str(path), 1, samples.info, continues=lambda root: False)
    for step in range(1, steps + 1):
        full = step % 1000 == 0 or step == 1
        sample = step // (1000 if full else 100) % SAMPLES + 1
        kinds = [*PARAMETER_KINDS, "state"] if full else PARAMETER_KINDS
        for kind in kinds if step % 100 == 0 or step == 1 else ():
            found = measurements[sample, kind]
            histograms = _histograms(samples, sample, kind) if full else None
            writer.write(step, replace(found, histograms=histograms))
        if full:
            writer.write(step, SentenceStates("batch", list(samples.sentences(sample))))
        origins = [Origin("corpus", line) for line in lines[step % SAMPLES]]
        writer.write(step, Lines.without_losses(origins))
        row = StepRow(step, *next(rows)[1:])
        writer.write_step(
            row,
            {
                name: getattr(row, name)
                for name in ("loss", "grad_norm", "learning_rate", "clip_factor")
            },
        )
    writer.close()


def _histograms(run: Run, step: int, kind: str) -> Histograms:
    (path,) = run.path.glob(f"*/histograms/{step}.{kind}.safetensors")
    with opened(path, "np") as (file, about):
        return histogram_files.decode(file, cast(histogram_files.About, about))
