"""All that our own passes over a training step need from a trainer.

A micro-batch is what one forward and backward pass saw. It can do two things: name its rows, and
run again with its own dropout. Shares, blame and the checks of a model are written once, on that.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from ..datatypes.lines import Lines

ALL_ROWS = slice(None)
NO_TOKEN = -1  # In `Rerun.gold`, where a position has nothing to predict.


class RowInput(NamedTuple):
    """An input of the model, and which of its axes runs over the rows of the batch."""

    tensor: Tensor
    axis: int


class Rerun(Protocol):
    """The result of running a micro-batch again."""

    @property
    def losses(self) -> Tensor:
        """(rows,). The gradient of each is that row's part of the step's `grad`."""

    @property
    def gold(self) -> Tensor | None:
        """(rows, time): the token that each position predicts. None if that is unknown."""

    @property
    def token_losses(self) -> Tensor | None:
        """(rows, time): minus the log-probability of `gold`, and 0 at `NO_TOKEN`."""

    @property
    def inputs(self) -> Sequence[RowInput]:
        """Token ids, and real-valued features. The features require a gradient."""


class MicroBatch(Protocol):
    """One forward and backward pass of the step that is being made."""

    def lines(self) -> Lines:
        """Names the rows, and gives their losses in the real pass where those are known."""

    @property
    def can_run_again(self) -> bool:
        """If not, `run_again` says why."""

    def run_again(self, rows: slice = ALL_ROWS, autocast: bool = True) -> Rerun:
        """Call inside `undisturbed(model)`. Only a run of all the rows has the same dropout.

        Raises `CannotRunAgain` where there is a plain reason why it cannot.
        """


class CannotRunAgain(Exception):
    """Its message is a clause that says why, for the user."""
