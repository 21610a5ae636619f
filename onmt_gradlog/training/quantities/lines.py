"""The corpus and line of every sentence of every step."""

from ...store.writer import RunWriter
from ..quantity import Quantity, Sample


class Origins(Quantity):
    name = "the batches' lines"

    def is_due(self, sample: Sample) -> bool:
        return True

    def on_gradients(self, sample: Sample, writer: RunWriter) -> None:
        if origins := sample.passes.origins():
            writer.write_origins(sample.row.step, origins)
