"""Runs every case, and counts the hits and the false alarms."""

import gc
import multiprocessing
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import torch

from onmt_gradlog import open_run
from onmt_gradlog.diagnose.verdict import problems
from onmt_gradlog.util.text import read_lines

from ..workload import print_table
from . import runs
from .cases import FAULTY, HEALTHY, SPIKE_OF_A_LINE, Case
from .corpus_faults import Pairs

# The size of the model and the seed. The rules were tuned on the first list alone.
CALIBRATION = [(48, 1), (64, 2), (96, 3), (56, 4), (80, 5)]
HELD_OUT = [(60, 6), (72, 7)]


class Outcome(NamedTuple):
    """The rule of a run's verdict, which is empty without findings, and its first step."""

    rule: str
    step: int


def measure(
    corpus: Sequence[Path], sentences: Sequence[Path] | None, calibrate: bool, only: str
) -> None:
    """`sentences` is a second corpus, of real sentences, for some of the healthy cases."""
    torch.set_num_threads(1)  # The cases run side by side, in forks of this process.
    for framework in ("onmt_gradlog.opennmt.commands", "onmt_gradlog.eole.launch"):
        import_module(framework)
    gc.freeze()  # Otherwise every fork's collector would walk, and so copy, the frameworks.
    variants = CALIBRATION if calibrate else HELD_OUT
    pairs = {False: _pairs(corpus), True: _pairs(sentences) if sentences else []}
    header = ["Set-up", "Trainer", *(f"{size} units, seed {seed}" for size, seed in variants)]
    for title, listed in (("Faulty runs", FAULTY), ("Healthy runs", HEALTHY)):
        cases = [case for case in listed if pairs[case.needs_sentences] and only in case.title]
        jobs = [(case, pairs[case.needs_sentences], *one) for case in cases for one in variants]
        context = multiprocessing.get_context("fork")
        with context.Pool(os.cpu_count(), maxtasksperchild=1) as pool:
            outcomes = iter(pool.starmap(_run, jobs, chunksize=1))
        rows, right = [], 0
        for case in cases:
            rows.append([case.title, case.trainer])
            for outcome in (next(outcomes) for _ in variants):
                is_right = outcome.rule in (case.causes or [""])
                if is_right:
                    right += 1
                rows[-1].append(_cell(outcome, is_right))
        print_table(f"{title}: the verdict is right in {right} of {len(jobs)}", header, rows)


def _pairs(files: Sequence[Path]) -> Pairs:
    sources, targets = map(read_lines, files)
    return [pair for pair in zip(sources, targets, strict=True) if all(map(str.strip, pair))]


def _run(case: Case, pairs: Pairs, size: int, seed: int) -> Outcome:
    folder, terminal = Path(tempfile.mkdtemp()), os.fdopen(os.dup(sys.stderr.fileno()), "w")
    try:
        runs.train(case, pairs, folder, size, seed)
    except (Exception, SystemExit) as error:  # A pool would wait for ever after a SystemExit.
        raise RuntimeError(f"{case.title} failed; see {folder / 'log'}") from error
    run = open_run(folder / runs.RUN_FOLDER)
    causes = [problem.cause for problem in problems(run.findings())]
    rule, step = (causes[0].rule, causes[0].step) if causes else ("", 0)
    if rule == "spike" and causes[0].cure and causes[0].cure.kind == "drop_lines":
        rule = SPIKE_OF_A_LINE
    print(f"{case.title} ({case.trainer}): {run.verdict()}", file=terminal, flush=True)
    shutil.rmtree(folder)
    return Outcome(rule, step)


def _cell(outcome: Outcome, is_right: bool) -> str:
    text = f"`{outcome.rule}` at {outcome.step}" if outcome.rule else "nothing"
    return text if is_right else f"**wrong:** {text}"
