"""`grad` and `applied_grad`."""

from ...capture.clipping import ClipLedger
from ...datatypes.measurements import Measurement
from ...measure.statistics import summarize
from ...store.writer import RunWriter
from ..quantity import Quantity, Sample
from ..selected_parameters import Chosen
from .cosines import GradientCopy


class Gradients(Quantity):
    name = "gradients"

    def __init__(self, chosen: Chosen, copy: GradientCopy, has_edits: bool) -> None:
        self._has_edits = has_edits
        self._chosen = chosen
        self._copy = copy
        self._of_grad: Measurement | None = None

    def is_due(self, sample: Sample) -> bool:
        was_read = sample.summaries is not None
        return was_read if sample.due.statistics or sample.due.histograms else sample.due.tensors

    def on_gradients(self, sample: Sample, writer: RunWriter) -> None:
        chosen, gradients, measurement = self._chosen, sample.gradients, None
        if sample.summaries is not None and gradients:
            measurement = chosen.measurement(sample, gradients, sample.summaries)
            if sample.due.statistics and self._copy.step == sample.row.step - 1:
                cosines = self._copy.cosines(measurement, gradients, sample.norms)
                measurement.stats["cosine_prev"] = cosines
        self._of_grad = measurement
        chosen.write(sample, writer, "grad", measurement, gradients)

    def before_update(self, sample: Sample, writer: RunWriter) -> None:
        if sample.summaries is not None and sample.is_healthy and not self._has_edits:
            sample.ledger = ClipLedger.where_worthwhile(sample.gradients)

    def on_applied(self, sample: Sample, writer: RunWriter) -> None:
        chosen, gradients, measurement = self._chosen, sample.gradients, None
        if self._of_grad and sample.ledger and (factor := sample.ledger.common_factor(gradients)):
            measurement = chosen.outline(gradients).scaled(self._of_grad, factor)
        elif sample.summaries is not None and gradients:
            summaries = summarize(list(gradients.values()), sample.due.histograms)
            measurement = chosen.measurement(sample, gradients, summaries)
        chosen.write(sample, writer, "applied_grad", measurement, gradients)
