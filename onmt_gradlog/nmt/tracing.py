"""States and gradients of saved checkpoints: in memory, or streamed into a run folder."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
from torch import Tensor
from tqdm import tqdm

from ..analysis.adapter_protocol import Example, Loaded
from ..analysis.attribution import METHODS, attribute
from ..analysis.evaluation import Evaluator, choose_states
from ..analysis.examples import Corpus, Tokenizer, windows
from ..analysis.isolation import evaluating
from ..capture.parameters import Parameters
from ..datatypes.rows import FLOW_ROWS, StepRow
from ..datatypes.states import DECODER, ENCODER, Sentence, StateKey
from ..diagnose.checkpoint_rules import CheckpointRules
from ..errors import UsageError
from ..measure.parameter_rows import Outline
from ..measure.state_pools import FlowPool, StatePool
from ..measure.statistics import summarize
from ..options import globs
from ..store import launches, sentence_files
from ..store.writer import RunWriter
from ..util.messages import logger


@dataclass(frozen=True, repr=False)
class Trace:
    sentences: list[Sentence]
    gradients: dict[str, Tensor]  # Of the summed loss; empty without targets.
    flow: pd.DataFrame  # As `Run.flow`; empty unless asked for.
    encoder_flow: pd.DataFrame

    def __repr__(self) -> str:
        states = len(self.sentences[0].states) if self.sentences else 0
        return (
            f"<Trace of {len(self.sentences):,} sentences with {states} states each, "
            f"{len(self.gradients)} gradients and {'no ' * self.flow.empty}flow>"
        )


@dataclass(frozen=True)
class Request:
    corpus: Corpus
    states: Any = None
    flow: bool = False
    decode: bool = False
    attribute: str | None = None
    heads: bool = False
    tokenized: bool = False
    from_command: bool = False

    def name(self, option: str, value: str = "=True") -> str:
        """As the user would write it."""
        return f"-{option}" if self.from_command else option + value


class Tracer:
    def __init__(self, loaded: Loaded, request: Request) -> None:
        self._adapter = adapter = loaded.adapter
        self._request = request
        has_targets = bool(request.corpus.tgt or request.decode or adapter.is_language_model)
        keys = self._check(has_targets)
        flag = request.name("tokenized")
        self._tokenizer = Tokenizer(adapter, request.corpus, request.tokenized, flag)
        self.evaluator = Evaluator(adapter, keys, has_targets)
        self.parameters = Parameters(adapter.model, lambda: adapter.groups)
        self.flow = FlowPool()

    def _check(self, has_targets: bool) -> list[StateKey]:
        """Returns the states to capture."""
        request, layout, name = self._request, self._adapter.layout, self._request.name
        targets = "-tgt or -decode" if request.from_command else "tgt_lines or decode=True"
        method = request.attribute
        for wrong, problem in (
            (
                request.flow and not has_targets,
                f"gradient flow needs target sentences: give {targets}",
            ),
            (
                method not in (None, *METHODS),
                f"{name('attribute', '')} must be saliency or integrated",
            ),
            (method and not has_targets, f"attribution needs target sentences: give {targets}"),
            (
                method and not layout.word_vectors,
                "attribution needs a table of source word vectors",
            ),
            (request.decode and request.corpus.tgt, f"give {targets}, not both"),
            (
                request.decode and self._adapter.is_language_model,
                f"a language model predicts its own input: leave out {name('decode')}",
            ),
            (
                request.heads and not layout.attentions,
                f"this model has no multi-head attention: leave out {name('heads')}",
            ),
        ):
            if wrong:
                raise UsageError(problem)
        try:
            wanted = globs(request.states or ())
        except ValueError as error:
            raise UsageError(f"{name('states', '')}: {error}") from None
        attributions = METHODS[method] if method else []
        withheld: dict[str, Sequence[StateKey]] = {
            f"target sentences: give {targets}": layout.offered(request.heads),
            name("heads"): layout.offered(heads=True),
            name("attribute", '="integrated"'): METHODS["integrated"],
        }
        offered = [*layout.offered(request.heads, has_targets), *attributions]
        keys = choose_states(name("states", ""), wanted, offered, withheld)
        return [key for key in keys if key not in attributions]

    def count_lines(self) -> int:
        """Checks each of them, too."""
        return sum(1 for _ in self._tokenizer.examples())

    def windows(self) -> Iterator[list[Sentence]]:
        for gap in self._adapter.layout.gaps:
            logger.warning(gap)
        for examples in windows(self._tokenizer.examples(), sentence_files.PER_FILE):
            if self._request.decode:
                examples = self._translated(examples)
            if self._request.flow:
                self.flow.add(self.evaluator.last_word_gradients(examples))
            found = self.evaluator.states(examples, into_parameters=True)
            if self._request.attribute:
                attribute(self._adapter, self._request.attribute, examples, found)
            yield found

    def _translated(self, examples: Sequence[Example]) -> list[Example]:
        with evaluating(self._adapter):
            targets = iter(
                self._adapter.translate([example for example in examples if example.src])
            )
        return [replace(e, tgt=next(targets)) if e.src else e for e in examples]


def trace_in_memory(loaded: Loaded, request: Request) -> Trace:
    tracer = Tracer(loaded, request)
    tracer.count_lines()
    found = [sentence for window in tracer.windows() for sentence in window]
    gradients = {name: grad.cpu() for name, grad in tracer.parameters.gradients().items()}
    rows = tracer.flow.rows()
    flows = (
        pd.DataFrame(rows[side], columns=FLOW_ROWS[side]._fields) for side in (DECODER, ENCODER)
    )
    return Trace(found, gradients, *flows)


def trace_to_folder(
    checkpoints: Sequence[str], load: Callable[[str], Loaded], request: Request, output: str
) -> int:
    """Writes a step for each checkpoint, holding one model and one window of lines at a time.

    Every checkpoint and line is checked before anything is written. Returns the number of lines.
    """
    by_step: dict[int, str] = {}
    for path in checkpoints:
        loaded = None  # Before the next one is read.
        loaded = load(path)
        if loaded.step in by_step:
            raise UsageError(
                f"{by_step[loaded.step]} and {path} are both of step {loaded.step}; trace them "
                "into two folders, which report can compare"
            )
        by_step[loaded.step] = path
        if not (lines := Tracer(loaded, request).count_lines()):
            raise UsageError(f"{request.corpus.src.name} is empty")
    with tqdm(total=lines * len(by_step), unit="line", desc="tracing") as progress:
        for index, (_, path) in enumerate(sorted(by_step.items())):
            if loaded is None or len(by_step) > 1:
                loaded = None
                loaded = load(path)
            _write_step(loaded, path, request, output, index > 0, progress.update)
    return lines


def _write_step(
    loaded: Loaded,
    path: str,
    request: Request,
    output: str,
    continues: bool,
    advance: Callable[[int], Any],
) -> None:
    tracer, step = Tracer(loaded, request), loaded.step
    parameters = tracer.parameters
    about = launches.describe(loaded.source, None, parameters.inventory()) | {"checkpoint": path}
    writer = RunWriter(output, step, about, key="-output", continues=lambda _: continues)
    try:
        pool, rules = StatePool(parameters.device), CheckpointRules(step, loaded.source.config)
        for window in tracer.windows():
            pool.add(window)
            rules.add(window)
            writer.write_sentences(step, "batch", window, start=(window[0].line or 1) - 1)
            advance(len(window))
        states = pool.measurement()
        writer.write_measurement(step, "state", states)
        writer.write_flow(step, tracer.flow.rows())

        totals = tracer.evaluator.totals
        row = StepRow(step, totals.batches, "accumulated", tokens=totals.tokens, skipped=True)
        if gradients := parameters.gradients():
            sets = parameters.groups, parameters.layers, parameters.gates
            outline = Outline(list(gradients), *sets, selected=gradients)
            summaries = summarize(list(gradients.values()), bins=True, parts=outline.parts)
            writer.write_measurement(step, "grad", outline.measurement(summaries, statistics=True))
            writer.write_tensors(step, "grad", gradients)
            row.loss = totals.loss / totals.tokens
            if not summaries.norms.nonfinite.any():
                row.grad_norm = summaries.norms.total
        for finding in rules.findings(parameters, row, states):
            logger.warning("finding: %s", finding.printable())
            writer.write_finding(finding)
        writer.write_step(row, {"loss": row.loss, "grad_norm": row.grad_norm})
        writer.sync()
    except OSError as error:
        raise UsageError(f"cannot write to {output}: {error.strerror}") from error
    finally:
        writer.close()
