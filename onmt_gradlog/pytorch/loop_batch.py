"""One batch of a user's loop, as the `MicroBatch` that replays and checks work on."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..analysis.micro_batch import ALL_ROWS, NO_TOKEN, CannotRunAgain, RowInput
from ..datatypes.lines import Lines
from ..datatypes.states import Origin
from .batch_labels import BatchLabels
from .cross_entropy import Criterion, Tokens, by_row
from .module_calls import Output, RecordedCall

CORPUS = "train"


class LoopBatch:
    """The calls of the model between one `log_batch` and the next."""

    def __init__(self, labels: BatchLabels, obstacle: str) -> None:
        """`obstacle` says why it cannot be run again, if that is known already."""
        self.labels = labels
        self.rows = len(labels.ids or ())
        self.obstacle = obstacle
        self.calls: list[RecordedCall] = []
        self.criterion: Criterion | None = None
        self.was_trained_on = False
        self.divisor = 1.0  # From the gradients at the outputs to the step's `grad`.

    def lines(self) -> Lines:
        return self._lines

    @property
    def can_run_again(self) -> bool:
        return not self._why_not_again()

    def run_again(self, rows: slice = ALL_ROWS, autocast: bool = True) -> "_Rerun":
        if reason := self._why_not_again():
            raise CannotRunAgain(reason)
        if rows != ALL_ROWS:
            raise CannotRunAgain("memory ran out")
        inputs, outputs = [], []
        for call in self.calls:
            of_call, results = call.run_again(autocast)
            inputs += of_call
            outputs += [(output, results[output.place]) for output in call.outputs]
        return _Rerun(inputs, outputs, self._tokens, self.divisor)

    @property
    def _outputs(self) -> list[Output]:
        return [output for call in self.calls for output in call.outputs]

    def _why_not_again(self) -> str:
        if reason := next(filter(None, [self.obstacle, *(c.obstacle() for c in self.calls)]), ""):
            return reason
        if all(output.gradient is None for output in self._outputs):
            return "the model returned no tensor with a row for each sample that the loss used"
        return ""

    @cached_property
    def _tokens(self) -> Tokens | None:
        return by_row(self.criterion, self._outputs[::-1], self.rows) if self.criterion else None

    @cached_property
    def _lines(self) -> Lines:
        labels = self.labels
        lines = Lines.without_losses([Origin(CORPUS, number) for number in labels.ids or ()])
        lines.texts = labels.texts or (lambda: [" ".join(row) for row in labels.tokens or ()])
        if tokens := self._tokens:
            is_token = tokens.gold != NO_TOKEN
            lines.tokens, lines.target_ids = is_token.sum(axis=1), tokens.gold[is_token]
            lines.summed_losses = -tokens.log_probs.sum(axis=1, dtype=np.float64, where=is_token)
            if labels.source_lengths is not None:
                lines.source_tokens = labels.source_lengths.numpy()
        else:
            outputs, rows = self._outputs, self.rows
            lines.loss_stand_ins = lambda: _squared_errors(outputs, rows)
        return lines


def _squared_errors(outputs: list[Output], rows: int) -> list[float]:
    """The squared gradient at a row's output. Under a squared error, it is the loss itself."""
    for output in reversed(outputs):
        if output.gradient is not None and output.axis is not None:
            by_row = output.gradient.movedim(output.axis, 0).reshape(rows, -1)
            return by_row.float().norm(dim=1).square().tolist()
    return []


class _Rerun:
    """The outputs of a batch's calls. Its parts are computed when they are asked for."""

    def __init__(
        self,
        inputs: list[RowInput],
        outputs: list[tuple[Output, Tensor]],
        tokens: Tokens | None,
        divisor: float,
    ) -> None:
        self.inputs = inputs
        self._outputs = outputs
        self._tokens = tokens
        self._divisor = divisor

    @cached_property
    def losses(self) -> Tensor:
        products = [
            (tensor.float() * output.gradient.float()).movedim(output.axis or 0, 0)
            for output, tensor in self._outputs
            if output.gradient is not None
        ]
        return (
            torch.stack([p.reshape(len(p), -1).sum(dim=1) for p in products]).sum(0) / self._divisor
        )

    @cached_property
    def gold(self) -> Tensor | None:
        if self._tokens is None:
            return None
        return torch.tensor(self._tokens.gold).to(self._outputs[-1][1].device)

    @cached_property
    def token_losses(self) -> Tensor | None:
        tokens, gold = self._tokens, self.gold
        if tokens is None or gold is None:
            return None
        logits = next(tensor for output, tensor in self._outputs if output is tokens.output)
        logits = logits.movedim(tokens.output.axis or 0, 0).reshape(len(gold), -1, logits.shape[-1])
        logits = logits[:, tokens.start : tokens.start + gold.shape[1]].float()
        log_probs = logits.log_softmax(dim=2).gather(2, gold.clamp(min=0)[:, :, None])
        return -log_probs[:, :, 0].masked_fill(gold == NO_TOKEN, 0)
