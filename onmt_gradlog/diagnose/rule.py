"""What a rule is, and what every rule knows of its run."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

from ..datatypes.lines import Lines
from ..datatypes.rows import Finding, StepRow
from ..datatypes.trainers import TrainerInfo
from .advice import Advice
from .evidence import Suspect, as_shares
from .facts import StepFacts
from .line_history import LineHistory
from .line_names import LineNames
from .progress import Progress
from .validations import Validations

# What is seen in a model whose steps have been too large, for the rules that find a cause of that.
EFFECTS_OF_LARGE_STEPS = (
    *("nonfinite", "scale_collapse", "norm_overflow", "spike", "always_clipped", "not_learning"),
    *("attention_saturated", "activations_growing", "attention_collapse", "saturated_gates"),
    *("dead_units", "vanishing", "no_gradient", "source_ignored"),
)


class RunContext:
    """What the rules share."""

    def __init__(self, trainer: TrainerInfo, never_used: Sequence[str] = ()) -> None:
        self.trainer = trainer
        self.terms = trainer.terms
        self.advice = Advice(trainer)
        self.names = LineNames(trainer)
        self.never_used = never_used  # Globs of parameters that the framework leaves idle.
        self.shapes: Mapping[str, Sequence[int]] = {}  # Of every parameter.
        self.trained: Sequence[str] = ()  # Those that are trainable, and that the optimizer holds.
        self.lines = LineHistory()
        self.progress = Progress()  # Of this launch.
        self.validations = Validations()
        self.findings: list[Finding] = []  # So far, with those of the launches that we continue.
        # The types of observation that a rule has asked for. A quantity removes what it delivers.
        self.requests: set[type] = set()

    def add_step(self, facts: StepFacts) -> None:
        """Called for each healthy step, before the rules are."""
        row, history = facts.row, self.lines
        history.add(row.step, facts.get(Lines) or Lines.without_losses([]))
        # With one kind of token, a guess costs nothing, and so compares with nothing.
        can_compare = history.guess_loss > 0.1
        over_guess = history.model_loss / history.guess_loss if can_compare else math.nan
        self.progress.add(row.step, row.loss, over_guess)
        self.validations.add_step(row.loss, row.learning_rate)

    def size_of(self, parameter: str) -> int:
        return math.prod(self.shapes[parameter])

    def is_matrix(self, parameter: str) -> bool:
        return len(self.shapes[parameter]) > 1

    def first_finding(self, *rules: str) -> Finding | None:
        return next((finding for finding in self.findings if finding.rule in rules), None)


class Rule:
    """One thing that can be wrong with a run. Its docstring says when it fires.

    A rule overrides only the methods that it needs. Its thresholds are class attributes.
    """

    name: ClassVar[str]
    title: ClassVar[str]  # In plain words, for the report.
    # The rules whose findings are effects of this one's, if both fire in a run.
    explains: ClassVar[tuple[str, ...]] = ()
    # Whether it can fire again for the same name. Most faults last, and are reported once.
    repeats: ClassVar[bool] = False

    def __init__(self, run: RunContext) -> None:
        self.run = run
        self.advice = run.advice

    @classmethod
    def is_cause(cls, own: Finding, other: Finding) -> bool:
        """Whether a finding of this rule explains another one.

        The steps do not matter here, since a fault that lasts may be found after its effects. A
        rule for a fault of one moment overrides this.
        """
        return other.rule in cls.explains

    def wants_replay(self, row: StepRow) -> bool:
        """Asked before the weights move. If so, `after_step` gets the shares as `Evidence`."""
        return False

    def after_step(self, facts: StepFacts) -> Iterable[Finding]:
        """Called for each step that was finite and made an update."""
        return ()

    def remember(self, row: StepRow) -> None:
        """Takes in such a step, before `after_step`. A resume calls it for the recorded steps."""

    def on_event(self, step: int, event: object) -> Iterable[Finding]:
        """Called for each of the events in `facts.py`."""
        return ()

    def on_checkpoint(self, facts: StepFacts) -> Iterable[Finding]:
        """Called by `trace`, which has one step and no history."""
        return ()

    def finding(
        self, step: int, name: str, summary: str, *message: str, lines: Sequence[Suspect] = ()
    ) -> Finding:
        """`summary` is one sentence for the verdict. Each part of `message` is a line of text."""
        text = "\n".join(filter(None, message))
        return Finding(self.name, step, name, text, as_shares(lines), summary)
