"""`score` and saliency, beside plain passes over the same lines and beside Captum."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from captum.attr import Saliency
from torch import Tensor

from onmt_gradlog.analysis.adapter_protocol import Adapter, Batch, Example
from onmt_gradlog.analysis.examples import OF_COMMANDS, Corpus, Text, Tokenizer, windows
from onmt_gradlog.analysis.score_job import stream
from onmt_gradlog.analysis.scoring import Wanted
from onmt_gradlog.api import load, prepare_scoring
from onmt_gradlog.nmt.tracing import Request, trace_in_memory
from onmt_gradlog.util.ranks import Ranks

from . import process
from .tables import publish_table
from .workload import TITLES, Workload

SCORED_LINES, ATTRIBUTED_LINES = 256, 200
PLAIN_BATCH = 32
_HEADER = ("Pass", "Seconds", "Against")


def measure(workload: Workload, model: str) -> None:
    """No time includes loading the checkpoint."""
    loaded = load(_checkpoint(workload, model), "cuda" if workload.gpu else "cpu")
    corpus, explained = _lines(workload, SCORED_LINES), _lines(workload, 1)
    examples = sorted(Tokenizer(loaded.adapter, corpus).examples(), key=lambda e: -len(e.src))

    def scored(*explained: Corpus) -> None:
        wanted = Wanted(explained=explained)
        scorer, tokenizers = prepare_scoring(loaded, [corpus], wanted, False, OF_COMMANDS)
        list(stream(scorer, tokenizers, Ranks(), show_progress=False))

    plain = partial(_plain_passes, loaded.adapter, examples)
    rows = [
        _row(
            f"{TITLES[model]}: `score` of {SCORED_LINES} lines, against a batched forward pass",
            scored,
            partial(plain, False),
        ),
        _row(
            "Their `influence`, against a forward and backward pass",
            partial(scored, explained),
            partial(plain, True),
        ),
    ]

    small = load(_checkpoint(workload, "small-lstm"), "cuda" if workload.gpu else "cpu")
    corpus = _lines(workload, ATTRIBUTED_LINES)
    request = Request(corpus, states="attribution", attribute="saliency")
    captum = partial(_captum, small.adapter, list(Tokenizer(small.adapter, corpus).examples()))
    title = f"2×128 LSTM: `saliency` of {ATTRIBUTED_LINES} lines, against Captum"
    rows.append(_row(title, partial(trace_in_memory, small, request), captum))
    publish_table("Passes over a checkpoint", _HEADER, rows)


def beside_busy_cores(workload: Workload) -> None:
    """Threads that spin while they wait for each other lose most of their time on a busy core."""
    files = ["-src", workload.src, "-tgt", workload.tgt, "-output", workload.folder / "scores.tsv"]
    score = partial(process.run, "score", "-model", _checkpoint(workload, "small-lstm"), *files)

    def under_load() -> None:
        with ExitStack() as stack:
            for _ in range(os.cpu_count() or 1):
                busy = stack.enter_context(
                    subprocess.Popen([sys.executable, "-c", "while 1: pass"])
                )
                stack.callback(busy.kill)
            score()

    title = "2×128 LSTM: the command `score` while every core is busy, against idle cores"
    publish_table("Beside another program", _HEADER, [_row(title, under_load, score)])


def _row(title: str, *actions: Callable[[], object]) -> list[str]:
    seconds = []
    for action in actions:
        start = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - start)
    return [title, *(f"{taken:.1f}" for taken in seconds)]


def _checkpoint(workload: Workload, model: str) -> str:
    config = workload.config(model, train_steps=1, batch_size=4, keep_checkpoint=1)
    process.run("stock", config)
    return str(config.parent / "model_step_1.pt")


def _lines(workload: Workload, count: int) -> Corpus:
    src, tgt = (
        Text(path.name, list(Text(str(path)))[:count]) for path in (workload.src, workload.tgt)
    )
    return Corpus(src, tgt)


def _scores(adapter: Adapter, batch: Batch) -> Tensor:
    model: torch.nn.Module = adapter.model.eval()
    return model.get_submodule("generator")(model(*batch.args)[0])


def _plain_passes(adapter: Adapter, examples: Sequence[Example], backward: bool) -> None:
    for group in windows((example for example in examples if example.src), PLAIN_BATCH):
        batch = adapter.batch(group)
        with torch.set_grad_enabled(backward):
            loss = torch.nn.functional.cross_entropy(
                _scores(adapter, batch).flatten(0, 1), batch.gold.flatten()
            )
        if backward:
            loss.backward()


def _captum(adapter: Adapter, examples: Sequence[Example]) -> None:
    assert adapter.layout.word_vectors is not None
    table = adapter.layout.word_vectors.module

    def log_probs(vectors: Tensor, batch: Batch) -> Tensor:
        with table.register_forward_hook(lambda *_: vectors):
            return (
                _scores(adapter, batch).log_softmax(dim=2).gather(2, batch.gold[..., None])[..., 0]
            )

    for batch in (adapter.batch([example]) for example in examples if example.src):
        vectors = table(batch.src).detach().requires_grad_()
        for position in range(batch.gold.shape[1]):
            Saliency(partial(log_probs, batch=batch)).attribute(vectors, target=position, abs=False)
