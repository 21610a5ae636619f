"""The commands that run a checkpoint."""

import csv
import io
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from glob import escape, glob
from typing import Any

from torch import distributed

from ..analysis.adapter_protocol import Loaded
from ..analysis.examples import Corpus, Text
from ..analysis.score_job import stream
from ..analysis.scoring import Score
from ..api import load, prepare_scoring
from ..errors import UsageError
from ..nmt.corpora import training_corpora
from ..nmt.trace_folder import trace_to_folder
from ..nmt.tracing import Request
from ..util.messages import counted, printable
from ..util.overwriting import files_named_in, refuse_to_overwrite
from ..util.ranks import Ranks
from ..util.text import parse_yaml, read_config, spreadsheet_safe
from .output import output_file
from .score_summary import Digest


def trace(args: Namespace) -> None:
    flags = args.states, args.flow, args.decode, args.attribute, args.heads, args.tokenized
    request = Request(_files(args.src, args.tgt), *flags, from_command=True)
    lines = trace_to_folder(args.model, partial(load, device=args.device), request, args.output)
    each = f" for each of {len(args.model)} checkpoints" if len(args.model) > 1 else ""
    print(printable(f"Traced {counted(lines, 'line')}{each} into {args.output}"))


def score(args: Namespace) -> None:
    if bool(args.config) == bool(args.src) or (args.config and args.tgt):
        raise UsageError("give -src and -tgt, or -config")
    if bool(args.explain_src) != bool(args.explain_tgt) or (
        args.explain_ref and not args.explain_src
    ):
        raise UsageError("influence needs both -explain_src and -explain_tgt")
    config = parse_yaml(read_config(args.config), args.config) if args.config else None
    corpora = training_corpora(config, args.config) if args.config else [_files(args.src, args.tgt)]
    explained = [
        _files(args.explain_src, path) for path in (args.explain_tgt, args.explain_ref) if path
    ]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the half table is removed.

    with _job() as ranks, ExitStack() as files:
        device = args.device
        if device == "cuda" and ranks.size > 1:
            device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
        with ranks.failing_together():
            loaded = load(args.model, device)
            refuse_to_overwrite("-output", args.output, _inputs(args, config, loaded))
            scorer, tokenizers = prepare_scoring(
                loaded,
                corpora,
                explained,
                args.grad_norm,
                args.tokenized,
                "-tokenized",
            )
            table = files.enter_context(output_file(args.output)) if ranks.rank == 0 else None
        digest = Digest(with_influence=bool(explained))
        if table:
            table.write(_table_row(scorer.columns))
        for row, pair in stream(scorer, tokenizers, ranks, show_progress=table is not None):
            if table:
                table.write(_table_row(_cells(row, scorer.columns)))
                digest.add(row, pair)
        names = [corpus.name for corpus in corpora]
        noise = scorer.noise.results(ranks, names) if scorer.noise else {}
        if table and not digest.lines:
            raise UsageError(f"{corpora[0].src.name} has no pair that can be scored")
    if table:
        print(digest.text(noise))


def _files(src: str, tgt: str | None) -> Corpus:
    return Corpus(Text.of_file(src), Text.of_file(tgt) if tgt else None, name=src)


def _inputs(args: Namespace, config: Any, loaded: Loaded) -> list[str]:
    flags = {name: value for name, value in vars(args).items() if name != "output"}
    shards = glob(escape(args.model.removesuffix(".pt")) + ".*safetensors")
    return [args.model, *shards, *files_named_in([flags, config, loaded.trainer.config])]


def _cells(score: Score, columns: Sequence[str]) -> list[str]:
    """A pair that was not scored has empty cells, so that `nan` always means a NaN."""
    cells = [spreadsheet_safe(printable(score.corpus).replace("\n", "\\n")), str(score.line)]
    for column in columns[2:]:
        cells.append("" if score.tokens is None else f"{getattr(score, column):.9g}")
    return cells


def _table_row(cells: Sequence[str]) -> bytes:
    line = io.StringIO()
    csv.writer(line, delimiter="\t", lineterminator="\n").writerow(cells)
    return line.getvalue().encode()


@contextmanager
def _job() -> Iterator[Ranks]:
    """The ranks that `torchrun` started, if it did. They exchange only the host's data."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ:
        yield Ranks()
        return
    distributed.init_process_group("gloo", timeout=timedelta(hours=12))
    try:
        yield Ranks.of_this_job()
    finally:
        distributed.destroy_process_group()
