"""Plants noise in a corpus, cleans it with a model that was trained on it, and trains again."""

import random
from collections.abc import Mapping
from functools import partial

import pandas as pd

from onmt_gradlog import open_run
from onmt_gradlog.analysis.line_evidence import script_of
from onmt_gradlog.cli.main import main

from ..tables import publish_table
from . import recipe_runs
from .corpus_faults import Pairs
from .detection import in_forks, in_new_folder
from .programs.job import RUN_FOLDER
from .recipes import OPENNMT, TRANSFORMER, Case

_NOISE, _STEPS = 0.05, 1500
_KEYS = TRANSFORMER | {"train_steps": _STEPS, "valid_steps": _STEPS, "log_hidden_states": False}


def measure(corpora: Mapping[str, Pairs]) -> None:
    jobs = [(True, _NOISE), (False, _NOISE), (False, 0.0)]
    header = [
        "Corpus and filter",
        "Lines dropped",
        "Share of the noise",
        "Noise among them",
        "Validation accuracy",
    ]
    tables = in_forks(partial(_run, corpora), jobs)
    publish_table("Cleaning", header, [row for rows in tables for row in rows])


def with_noise(pairs: Pairs, share: float) -> Pairs:
    """Six kinds in turn: wrong, cut, copied, appended, swapped and garbage targets."""
    generator, noisy = random.Random(0), list(pairs)
    words = sorted({word for _, target in pairs for word in target.split()})
    for turn, place in enumerate(generator.sample(range(len(pairs)), round(share * len(pairs)))):
        (source, target), other = pairs[place], generator.choice(pairs)[1]
        tokens = target.split()
        noisy[place] = [
            (source, other),
            (source, " ".join(tokens[: max(1, len(tokens) // 2)])),
            (source, source),
            (source, f"{target} {other}"),
            (target, source),
            (source, " ".join(generator.choices(words, k=len(tokens)))),
        ][turn % 6]
    return noisy


def _run(corpora: Mapping[str, Pairs], job: tuple[bool, float]) -> list[list[str]]:
    is_sentences, share = job
    clean = corpora["sentences" if is_sentences else "words"][: -recipe_runs.VALIDATION_LINES]
    pairs = with_noise(clean, share)
    noise = {line for line, pair in enumerate(pairs, 1) if pair != clean[line - 1]}

    def accuracy_on(kept: Pairs) -> float:
        case = Case("", OPENNMT, _KEYS, corpus=lambda _: kept, needs_sentences=is_sentences)
        recipe_runs.train(case, recipe_runs.write_config(case, corpora))
        return float(
            open_run(RUN_FOLDER).validation().query("metric == 'accuracy'")["value"].iloc[-1]
        )

    def row(name: str, dropped: set[int], accuracy: str = "") -> list[str]:
        found = len(dropped & noise)
        shares = [
            f"{found / len(whole):.0%}" if noise and whole else "" for whole in (noise, dropped)
        ]
        corpus = f"{'Sentences' if is_sentences else 'Words'}, {share:.0%} noise"
        return [f"{corpus}: {name}", f"{len(dropped):,} of {len(pairs):,}", *shares, accuracy]

    with in_new_folder("cleaning"):
        scores = f"{accuracy_on(pairs):.1f}"
        main(
            [
                "score",
                "-model",
                f"model_step_{_STEPS}.pt",
                "-config",
                "config.yaml",
                "-cleaned",
                "clean",
            ]
        )
        dropped = set(pd.read_table("clean/dropped.tsv")["line"])
        if noise and not is_sentences:
            scores += (
                f", then {accuracy_on([p for n, p in enumerate(pairs, 1) if n not in dropped]):.1f}"
            )
        return [
            row("`score -cleaned`", dropped, scores),
            row("lengths and script", _plain_filters(pairs)),
        ]


def _plain_filters(pairs: Pairs) -> set[int]:
    """One side is over twice as long as the other, or the target is not in the usual script."""
    usual = pd.Series([script_of(target) for _, target in pairs]).mode()[0]
    dropped = set()
    for line, (source, target) in enumerate(pairs, 1):
        shorter, longer = sorted((len(source.split()), len(target.split())))
        if longer > 2 * shorter or script_of(target) != usual:
            dropped.add(line)
    return dropped
