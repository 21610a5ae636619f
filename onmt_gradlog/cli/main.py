"""`onmt-gradlog`"""

import argparse
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from .. import __version__
from ..errors import UsageError, exit_on_error
from ..util.messages import format_bytes, listed
from ..store.folder import DamageWarning, whole_or_absent
from . import hide_opennmt_deprecations

PROGRAM = "onmt-gradlog"


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    hide_opennmt_deprecations()
    with exit_on_error(PROGRAM):
        if argv and argv[0] == "translate":  # Every further word is OpenNMT's to parse.
            from ..opennmt.commands import translate

            return translate(argv[1:])
        args = _parser().parse_args(argv)
        logging.basicConfig(format=f"{PROGRAM}: %(message)s")
        warnings.formatwarning = _plain_warning
        try:
            args.command(args)
            sys.stdout.flush()
        except BrokenPipeError:  # As in `show RUN | head`.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _plain_warning(message: Any, category: type[Warning], *where: Any, **more: Any) -> str:
    return (
        f"{PROGRAM}: {'warning' if category is DamageWarning else category.__name__}: {message}\n"
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=PROGRAM,
        description="Read what onmt-train-gradlog recorded, or look into a checkpoint.",
    )
    parser.add_argument("-version", "--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: Any, text: str, takes_run: bool = True) -> Any:
        own = commands.add_parser(name, help=text, description=text)
        own.set_defaults(command=function)
        if takes_run:
            own.add_argument("run", metavar="RUN", help="a run folder")
        return lambda flag, text, **kw: own.add_argument(f"-{flag}", f"--{flag}", help=text, **kw)

    command("show", _show, "summarise a run: steps, per-layer norms and findings")

    flag = command("report", _report, "draw a run as one offline HTML file")
    flag("output", "the file to write (default: RUN/report.html)")

    flag = command("trace", _trace, "record the states and gradients of a checkpoint", False)
    flag("model", "the checkpoint", required=True)
    flag("src", "UTF-8 text, one sentence of at most 1,024 tokens per line", required=True)
    flag("tgt", "their translations; adds the decoder and every gradient")
    flag("output", "the run folder to write", required=True)
    flag("states", "globs of the signals to keep (default: all)", nargs="+", metavar="GLOB")
    flag("flow", "also measure gradient flow by lag", action="store_true")
    flag("device", "cpu (the default), cuda or cuda:N", default="cpu")

    flag = command("export", _export, "write a step's states for other tools")
    flag("format", "NeuroX's HDF5, or NumPy's archive", choices=("neurox", "npz"), required=True)
    flag("output", "the file to write", required=True)
    flag("step", "default: the last that has states", type=int)
    flag("source", "default: batch", choices=("batch", "probe"), default="batch")
    flag("side", "for neurox; default: the encoder, if any", choices=("encoder", "decoder"))
    flag("signal", "for neurox: h (the default), c, gate_f, output, ...", default="h")

    command("translate", None, "onmt_translate, able to open checkpoints on torch 2.6+", False)
    return parser


def _show(args: argparse.Namespace) -> None:
    from ..report.terminal import summary
    from ..store.reader import open_run

    print(summary(open_run(args.run)))


def _report(args: argparse.Namespace) -> None:
    from ..report.page import render
    from ..store.reader import open_run

    run = open_run(args.run)
    page = render(run)
    with _output(args.output or run.path / "report.html") as file:
        file.write(page.encode())


def _trace(args: argparse.Namespace) -> None:
    from ..analysis.tracing import trace_files

    lines = trace_files(
        args.model, args.src, args.tgt, args.output, args.states, args.flow, args.device
    )
    print(f"Traced {lines:,} lines into {args.output}")


def _export(args: argparse.Namespace) -> None:
    from ..store import export
    from ..store.reader import open_run

    run = open_run(args.run)
    steps = run.state_steps
    if not steps:
        raise UsageError(f"{args.run} has no states; train with log_hidden_states, or use trace")
    step = steps[-1] if args.step is None else args.step
    if step not in steps:
        raise UsageError(f"-step: {step} has no states; choose from {listed(map(str, steps), 12)}")
    sentences = run.sentences(step, args.source)
    if not sentences:
        raise UsageError(f"-source: step {step} has no {args.source} sentences")
    with _output(args.output) as file:
        if args.format == "npz":
            export.write_npz(sentences, file)
        else:
            export.write_neurox(sentences, file, args.side, args.signal)


@contextmanager
def _output(name: str | Path) -> Iterator[BinaryIO]:
    path = Path(name).resolve()
    if path.exists() and not path.is_file():
        raise UsageError(f"-output: {name} exists and is not a file")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with whole_or_absent(path) as file:
            yield file
    except OSError as error:
        raise UsageError(f"cannot write {name}: {error.strerror}; name another -output") from error
    print(f"Wrote {name} ({format_bytes(path.stat().st_size)})")
