"""The folder of a 100,000-step run at the defaults: its size, and the time to read it.

Such a run has 100 samples of everything, so 100 real steps are recorded in full. The real
writer then lays those samples out at the default intervals.
"""

import itertools
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median

from onmt_gradlog import open_run
from onmt_gradlog.records.rows import PARAMETER_KINDS, Histogram, Measurement, Scalars, StepRow
from onmt_gradlog.store.reader import Run, describe
from onmt_gradlog.store.writer import RunWriter
from onmt_gradlog.util.messages import format_bytes

from . import process
from .workload import SWITCHES, Workload, print_table

SAMPLES = 100


def measure(workload: Workload, model: str) -> None:
    intervals = {f"gradlog_{name}every": 1 for name in ("", "histogram_", "state_")}
    # A sample holds 4 sentences whatever the batch, and small batches are quicker.
    config = workload.config(model, train_steps=SAMPLES, batch_size=8, **SWITCHES, **intervals)
    process.run("ours", config)
    samples = open_run(config.parent / "model_gradlog")
    long, longer = config.parent / "long", config.parent / "longer"
    _stretch(samples, long, 100_000, bulk=True)
    _stretch(samples, longer, 1_000_000, bulk=False)

    def command(*arguments: str | Path) -> Callable[[], object]:
        words = [sys.executable, "-c", "from onmt_gradlog.cli.main import main; main()", *arguments]
        return lambda: subprocess.run(words, check=True, capture_output=True)

    size = sum(path.stat().st_size for path in long.rglob("*") if path.is_file())
    timed = {
        "Gradient norms of 100,000 steps": lambda: open_run(long).scalars(kind="grad", stat="norm"),
        "The same of 1,000,000": lambda: open_run(longer).scalars(kind="grad", stat="norm"),
        "`onmt-gradlog --help`": command("--help"),
        "`onmt-gradlog show`": command("show", long),
        "`onmt-gradlog report`": command("report", long),
    }
    rows = [["Disk, with TensorBoard's events", format_bytes(size)]]
    rows += [[name, _seconds(action)] for name, action in timed.items()]
    rows.append(["The report's size", format_bytes((long / "report.html").stat().st_size)])
    print_table(f"{model}: a 100,000-step run's folder", ["What", "Median (range) of 5"], rows)


def _seconds(action: Callable[[], object]) -> str:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return f"{median(times):.2f} s ({min(times):.2f} to {max(times):.2f})"


def _stretch(samples: Run, path: Path, steps: int, bulk: bool) -> None:
    """Without `bulk`, the same intervals but no histograms or states."""
    scalars: dict[tuple[int, str], dict[str, Scalars]] = defaultdict(dict)
    for step, kind, level, name, stat, value in samples.scalars().itertuples(index=False):
        scalars[step, kind].setdefault(name, Scalars(level, name, {})).stats[stat] = value
    rows = itertools.cycle(samples.steps().itertuples(index=False))

    writer = RunWriter(str(path), 1, describe(samples), new_run=True)
    for step in range(1, steps + 1):
        full = bulk and (step % 1000 == 0 or step == 1)
        sample = step // (1000 if full else 100) % SAMPLES + 1
        for kind in PARAMETER_KINDS + ("state",) * full if step % 100 == 0 or step == 1 else ():
            measurement = Measurement(list(scalars[sample, kind].values()))
            for level, name, _ in measurement.scalars if full else ():
                if level != "slice":
                    edges, counts = samples.histogram(sample, kind, name)
                    measurement.histograms[name] = Histogram(edges, counts, 0.0, 0.0)
            writer.write_measurement(step, kind, measurement)
        if full:
            writer.write_sentences(step, "batch", list(samples.sentences(sample)))
        writer.write_step(StepRow(step, *next(rows)[1:]))
    writer.close()
