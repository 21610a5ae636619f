"""Every case on the same batches, interleaved in one process, with its own work timed."""

import copy
import logging
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from statistics import mean, stdev
from typing import Any
from unittest.mock import patch

import onmt.bin.train
from onmt.trainer import Trainer
from onmt.utils import Statistics

from onmt_gradlog.opennmt.trainer import adopt
from onmt_gradlog.options import parse_options

from .peers import PEERS
from .stopwatch import Stopwatch, background_seconds, now
from .workload import OURS, Workload, print_table

# At the defaults a step is of three sorts: a number of that sort, and its share of the steps.
DEFAULT_STEPS = {"plain": (7, 0.99), "statistics": (100, 0.009), "everything": (1000, 0.001)}


def measure(workload: Workload, model: str, rounds: int) -> None:
    config = workload.config(model)
    opt = onmt.bin.train._get_parser().parse_known_args(["-config", str(config)])[0]
    samples: dict[str, list[tuple[float, float, float]]] = defaultdict(list)

    def train(trainer: Any, batches: Any, *args: Any, **kwargs: Any) -> None:
        with _cases(trainer, opt, str(config.parent)) as (cases, stopwatch):
            source, order = trainer._accum_batches(batches), random.Random(0)
            for round_number in range(rounds + 1):
                batch, normalization = next(source)
                for name in order.sample(list(cases), len(cases)):
                    background, start = background_seconds(), now()
                    cases[name](batch, normalization, Statistics(), Statistics())
                    whole, own = now() - start, stopwatch.lap()
                    time.sleep(0.2)  # For background writers to catch up.
                    if round_number:  # The first round warms every case up.
                        spent = background_seconds() - background
                        samples[name].append((whole, own, spent))
        size = sum(p.numel() for p in trainer.model.parameters())
        _report(f"{model}, {size / 1e6:.0f}M parameters", samples)

    logging.disable(logging.WARNING)
    with patch.object(Trainer, "train", train):
        onmt.bin.train.train(opt)


@contextmanager
def _cases(
    trainer: Any, opt: Any, folder: str
) -> Iterator[tuple[dict[str, Callable[..., None]], Stopwatch]]:
    def case(own: Any, step: int = 2, attached: Any = nullcontext) -> Callable[..., None]:
        def run(*args: Any) -> None:
            trainer.optim._training_step = step
            with attached():
                own._gradient_accumulation(*args)

        return run

    cases, stopwatch = {"stock": case(trainer)}, Stopwatch()
    with ExitStack() as stack:
        for name, keys in OURS.items():
            options = parse_options({**keys, "gradlog_dir": f"{folder}/{name}"})
            own = adopt(copy.copy(trainer), options, opt, trainer.scoring_preparator.vocabs)
            session = own._gradlog_start(100_000)
            assert session is not None
            stack.callback(session.close)
            if name == "defaults":
                cases |= {f"defaults: {s}": case(own, n) for s, (n, _) in DEFAULT_STEPS.items()}
            else:
                cases[name] = case(own)
        peers = {name: build(trainer, folder) for name, build in PEERS.items()}
        for name, peer in peers.items():
            stack.callback(peer.close)
            cases[name] = case(trainer, attached=peer.attached)
        stack.enter_context(stopwatch.attached(*peers.values()))
        yield cases, stopwatch


def _report(title: str, samples: dict[str, list[tuple[float, float, float]]]) -> None:
    stock, _, idle = map(list, zip(*samples.pop("stock"), strict=True))
    sorts = [(samples[f"defaults: {sort}"], share) for sort, (_, share) in DEFAULT_STEPS.items()]
    samples["defaults"] = [
        (a, b, c)
        for i in range(len(stock))
        for a, b, c in [[sum(rows[i][k] * share for rows, share in sorts) for k in range(3)]]
    ]

    def spread(seconds: list[float]) -> str:
        return f"{1000 * mean(seconds):,.1f} ± {1000 * stdev(seconds):,.1f}"

    rows = []
    for name in (
        "defaults",
        *(f"defaults: {sort}" for sort in DEFAULT_STEPS),
        *[*OURS, *PEERS][1:],
    ):
        whole, own, background = map(list, zip(*samples[name], strict=True))
        behind = max(0.0, mean(background) - mean(idle))  # wandb's service ticks in every case.
        share = (mean(own) + behind) / mean(stock)
        added = [ours - theirs for ours, theirs in zip(whole, stock, strict=True)]
        rows.append([name, spread(own), f"{1000 * behind:.1f}", f"{share:.2%}", spread(added)])
    print_table(
        f"{title}: a stock step takes {spread(stock)} ms (mean ± SD over {len(stock)} batches)",
        ["Case", "Own work, ms", "Background, ms", "Over stock", "Whole step less stock's, ms"],
        rows,
    )
