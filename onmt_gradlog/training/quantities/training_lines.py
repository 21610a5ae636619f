"""The corpus, line and loss of every sentence of every step."""

from ...datatypes.lines import Lines
from ..quantity import Outputs, Quantity, StepContext


class TrainingLines(Quantity):
    """Asks each micro-batch to name its rows."""

    name = "the batches' lines"

    def on_gradients(self, step: StepContext) -> Outputs:
        if parts := [micro_batch.lines() for micro_batch in step.passes.micro_batches]:
            yield Lines.joined(parts)
