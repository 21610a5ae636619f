"""The time that a user waits: whole runs with and without recording, in alternating order.

The speed of a shared machine drifts. So each round runs stock and the recorded cases one after the
other, and the next round runs them in the opposite order. Only runs of one round are compared.
"""

import re
import shutil
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median
from typing import Any

from onmt_gradlog.store.folder import own_size
from onmt_gradlog.util.messages import format_bytes

from . import process
from .folder import FOLDER_HEADER
from .stopwatch import LOGGER
from .tables import print_profile, print_table, publish_table
from .workload import SWITCHES, TITLES, Workload

Result = dict[str, Any]
SMALL_STEPS, WATCHED_STEPS, DISK_STEPS = 300, 1000, 350
DEFAULT_STEPS, HISTOGRAM_STEPS = 100, 40
_OF_LOOP_RULES = re.compile(
    "first_batches|discard|validation_passes|label_layout|loss_graph|packed_tensors|softmax|"
    "broadcast|labels_shifted|end_token|padding|dropout_in|batch_repeated|unscaled|not_shuffled"
)


def small_models(workload: Workload, rounds: int) -> None:
    """The worst case: a short run of a model whose steps are short."""

    def train(case: str) -> Result:
        keys = {} if case == "stock" else SWITCHES
        return process.run(case, workload.config("first-run", train_steps=SMALL_STEPS, **keys))

    def loop(case: str) -> Result:
        return process.run("loop", case, workload.folder / "loop", WATCHED_STEPS)

    for title, run, steps in (
        (f"A 64-unit biLSTM, {SMALL_STEPS} steps, `log_all`", train, SMALL_STEPS),
        (f"A 2×64 LSTM under `watch`, {WATCHED_STEPS:,} steps, `log_all`", loop, WATCHED_STEPS),
    ):
        profiled = run("profiled")
        _compare(run, {"ours": title}, rounds)
        ours = profiled["seconds"][LOGGER]
        share = ours / (profiled["cpu"] - ours)
        print(f"\nThe time attributed to our code is {share:.0%} of the rest.")
        places = profiled["profile"].items()
        of_loop_rules = sum(time for place, time in places if _OF_LOOP_RULES.search(place)) / 1e6
        share = of_loop_rules / (profiled["cpu"] - ours)
        print(f"The checks of the loss, the labels and the loop take {share:.1%}.")
        print(f"Loading the kernel takes {profiled['kernel_load']:.1f} s, once per process.")
        print_profile("this run", Counter(profiled["profile"]), steps)


def default_model(workload: Workload, model: str, rounds: int) -> None:
    name = TITLES[model]
    of_defaults = {"defaults": f"{name}, {DEFAULT_STEPS} steps, at the intervals of a long run"}
    of_histograms = {
        "histograms": f"{name}, {HISTOGRAM_STEPS} steps, each with gradient histograms",
        "wandb.watch": f"{name}, {HISTOGRAM_STEPS} steps, with `wandb.watch` in our place",
    }
    for steps, titles in ((DEFAULT_STEPS, of_defaults), (HISTOGRAM_STEPS, of_histograms)):
        _compare(partial(process.run_case, workload, model, train_steps=steps), titles, rounds)


def disk(workload: Workload) -> None:
    config = workload.config("small-transformer", train_steps=DISK_STEPS, **SWITCHES)
    process.run("ours", config)
    root = config.parent / "model_gradlog"
    title = f"{DISK_STEPS} steps of a 2×48 Transformer, with `log_all`"
    publish_table("Disk", FOLDER_HEADER, [[title, format_bytes(own_size(root))]])
    rows = []
    for pattern in ("tensorboard/*", "*/statistics/*", "*/histograms/*", "*/sentences/*"):
        rows.append([pattern, format_bytes(sum(p.stat().st_size for p in root.glob(pattern)))])
    print_table("Its parts", ["Files", "Size"], rows)
    shutil.rmtree(config.parent)


def _compare(run: Callable[[str], Result], titles: Mapping[str, str], rounds: int) -> None:
    results: dict[str, list[Result]] = {case: [] for case in ("stock", *titles)}
    order = list(results)
    for _ in range(rounds):
        for case in order:
            results[case].append(run(case))
        order.reverse()
    stock = results.pop("stock")

    def added(case: str, clock: str) -> str:
        pairs = zip(results[case], stock, strict=True)
        shares = [ours[clock] / theirs[clock] - 1 for ours, theirs in pairs]
        return f"{median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})"

    seconds = f"{median(one['wall'] for one in stock):.1f} s"
    rows = [[titles[c], seconds, added(c, "cpu"), added(c, "wall"), str(rounds)] for c in titles]
    header = ["Whole run", "Stock", "Added CPU time", "Added waiting", "Pairs"]
    publish_table("Whole runs", header, rows)
