"""Runs a training step's passes again, with their dropout, to find the rows that did it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ..diagnose.evidence import Evidence, Suspect, suspects_of
from ..measure.values import device_of
from ..util.messages import describe_error
from .blame import Blame
from .inner_products import inner_products, twice_differentiable
from .isolation import states_only, undisturbed
from .lookups import noting_lookups, row_inputs
from .micro_batch import ALL_ROWS, CannotRunAgain, MicroBatch, RowInput

T = TypeVar("T")
_SLICED = (
    "Memory was short, so the replay took a few rows at a time. Its result is approximate if the "
    "model has dropout, or if its rows depend on each other."
)

_SUM_TOLERANCE = 0.02


class _RowHealth(NamedTuple):
    """What is finite in one row of a replay."""

    has_finite_input: bool
    has_finite_loss: bool
    has_finite_gradient: bool

    @property
    def is_finite(self) -> bool:
        return all(self)


class Replay:
    """Of this rank's micro-batches. It changes nothing, and a failure is only a caveat."""

    def __init__(self, model: nn.Module, micro_batches: Sequence[MicroBatch]) -> None:
        self._model = model
        self._micro_batches = micro_batches
        self._evidence = Evidence(caveats=list(_known_caveats(model)))

    def shares(
        self, parameters: Sequence[Tensor], gradients: Sequence[Tensor], norm: float
    ) -> Evidence:
        """Each row's ⟨gᵢ, G⟩ / ‖G‖², where G is `gradients` and gᵢ is the row's part of it."""

        def shares_of(micro_batch: MicroBatch, rows: slice) -> list[float]:
            with undisturbed(self._model), twice_differentiable(self._model):
                losses = micro_batch.run_again(rows).losses
                return (inner_products(losses, parameters, gradients, norm) / norm).tolist()

        with self._failure_as_caveat():
            suspects = []
            for micro_batch, rows in self._with_rows():
                shares = self._in_slices(partial(shares_of, micro_batch), len(rows))
                suspects += [row._replace(share=s) for row, s in zip(rows, shares, strict=True)]
            self._evidence.suspects = suspects
        return self._evidence

    def fault(self, loss_scale: float) -> Evidence:
        """The first module to go bad, and the rows whose own loss or gradient does."""
        with self._failure_as_caveat():
            for micro_batch, rows in self._with_rows():
                found = self._in_slices(partial(self._blame, micro_batch, loss_scale), len(rows))
                for row, health in zip(rows, found, strict=True):
                    if not health.is_finite:
                        suspect = row._replace(has_bad_input=not health.has_finite_input)
                        if not health.has_finite_loss:
                            suspect = suspect._replace(summed_loss=math.inf)
                        self._evidence.suspects.append(suspect)
        return self._evidence

    def _with_rows(self) -> list[tuple[MicroBatch, list[Suspect]]]:
        named = [
            (micro_batch, suspects_of(micro_batch.lines(), number))
            for number, micro_batch in enumerate(self._micro_batches, 1)
        ]
        self._evidence.batch = [row for _, rows in named for row in rows]
        return named

    def _blame(self, micro_batch: MicroBatch, loss_scale: float, rows: slice) -> list["_RowHealth"]:
        """Notes the first module to go bad, and returns what is finite in each row."""
        model, blame = self._model, Blame(self._model)
        with undisturbed(model), states_only(model):
            with noting_lookups(model) as lookups, blame.attached():
                rerun = micro_batch.run_again(rows)
                losses = rerun.losses
            blame.check("loss", "the loss", losses)
            inputs = row_inputs(lookups, rerun)
            for given in inputs:
                given.tensor.retain_grad()
            if losses.requires_grad:
                (losses.sum() * loss_scale).backward()
        if blame.place and not self._evidence.place:
            self._evidence.place, self._evidence.culprit = blame.place, blame.culprit

        # Rows do not mix, so a bad gradient anywhere in one arrives at that row's own inputs.
        gradients = [RowInput(t.grad, axis) for t, axis in inputs if t.grad is not None]
        columns = _finite_rows(inputs, losses), losses.isfinite(), _finite_rows(gradients, losses)
        return [_RowHealth(*row) for row in torch.stack(columns, dim=1).tolist()]

    def _in_slices(self, work: Callable[[slice], list[T]], rows: int) -> list[T]:
        """A replay needs more memory than training. If that runs out, it takes fewer rows."""
        size = rows
        while True:
            try:
                if size == rows:
                    return work(ALL_ROWS)
                starts = range(0, rows, size)
                found = [value for start in starts for value in work(slice(start, start + size))]
                if _SLICED not in self._evidence.caveats:
                    self._evidence.caveats.append(_SLICED)
                return found
            except (RuntimeError, MemoryError) as error:
                if size == 1 or not _is_lack_of_memory(error):
                    raise
            size = (size + 1) // 2

    @contextmanager
    def _failure_as_caveat(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = str(error) if isinstance(error, CannotRunAgain) else describe_error(error)
            self._evidence.caveats.append(f"The step could not be replayed ({reason}).")
            self._evidence.failed = True


def check_shares(evidence: Evidence, must_add_up: bool) -> None:
    """The shares of all the ranks add up to 1 if the replay was exact. If not, this says so."""
    total = sum(suspect.share for suspect in evidence.suspects)
    if evidence.failed:
        evidence.suspects = []
    elif evidence.suspects and not abs(total - 1) < _SUM_TOLERANCE:
        result = "they name no sample" if must_add_up else "they are approximate"
        evidence.caveats.append(
            f"The shares add up to {total:.0%} and not to 100%, so {result}: the dropout could "
            "not be replayed, or the loss has terms that belong to no single row."
        )
        if must_add_up:
            evidence.suspects = []


def _finite_rows(tensors: Sequence[RowInput], losses: Tensor) -> Tensor:
    is_finite = torch.ones_like(losses, dtype=torch.bool)
    for tensor, axis in tensors:
        is_finite &= tensor.movedim(axis, 0).reshape(len(losses), -1).isfinite().all(dim=1)
    return is_finite


def _is_lack_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError | torch.cuda.OutOfMemoryError):
        return True
    return any(words in str(error) for words in ("out of memory", "allocate memory", "bad_alloc"))


def _known_caveats(model: nn.Module) -> Iterator[str]:
    if device_of(model).type == "cuda" and torch.backends.cudnn.enabled:
        rnns = (module for module in model.modules() if isinstance(module, nn.RNNBase))
        if any(rnn.dropout and rnn.num_layers > 1 for rnn in rnns):
            yield "The dropout inside cuDNN's RNN could not be replayed."
