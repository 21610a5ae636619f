"""The commands that read run folders."""

from argparse import Namespace

from ..errors import UsageError
from ..report.comparison import Comparison
from ..store import export as formats
from ..store import folder
from ..store.reader import open_run
from ..util.messages import listed
from .output import output_file, output_folder


def show(args: Namespace) -> None:
    from ..report.terminal import summary

    print(summary(Comparison.of(args.runs), args.parameters))


def report(args: Namespace) -> None:
    from ..report.page import render

    runs = list(map(open_run, args.runs))
    if len(runs) > 1 and not args.output:
        raise UsageError("-output: a report of several runs needs the name of its file")
    page = render(runs, args.steps, args.lines)
    with output_file(args.output or runs[0].path / folder.REPORT) as file:
        file.write(page.encode(errors="backslashreplace"))


def export(args: Namespace) -> None:
    run = open_run(args.runs[0])
    if args.format == "csv":
        with output_folder(args.output) as path:
            return formats.write_csv(run, path)
    steps = run.state_steps
    if not steps:
        raise UsageError(f"{run.path} has no states; train with log_hidden_states, or use trace")
    step = steps[-1] if args.step is None else args.step
    if step not in steps:
        raise UsageError(f"-step: {step} has no states; choose from {listed(map(str, steps), 12)}")
    sentences = run.sentences(step, args.source)
    if not sentences:
        raise UsageError(f"-source: step {step} has no {args.source} sentences")
    if args.format == "lstmvis":
        with output_folder(args.output) as path:
            return formats.write_lstmvis(
                sentences, path, args.side, f"{run.path.name}, step {step}"
            )
    with output_file(args.output) as file:
        if args.format == "npz":
            formats.write_npz(sentences, file)
        else:
            formats.write_neurox(sentences, file, args.side, args.signal)
