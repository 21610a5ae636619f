"""`weight`, and `update`, which is measured from the weights themselves."""

import math
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from ...datatypes.measurements import UPDATE, WEIGHT
from ...measure.statistics import copy_and_summarize, summarize_change
from ...measure.values import buffers_like
from ..quantity import Outputs, Quantity, Setup, StepContext
from ..schedule import Interval


class Updates(Quantity):
    """Copies the weights before the step, and subtracts that copy after it."""

    name = "updates"
    kinds = (WEIGHT, UPDATE)
    switch = "log_updates"
    intervals = ("statistics", "histograms", "tensors")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._copies: list[Tensor] = []
        self._form_of_copies: list[object] = []
        self._has_updated = False  # A step that stops the run has no `before_update`.

    @property
    def needs_every_rank(self) -> bool:
        return self.setup.parameters.is_sharded

    def size(self) -> Mapping[Interval, int]:
        return self.setup.selected.size(len(self.kinds))

    def read_gradients(self, step: StepContext) -> Outputs:
        self._has_updated = False
        return ()

    def before_update(self, step: StepContext) -> Outputs:
        weights = self.setup.parameters.weights()
        tensors = list(weights.values())
        copies = self._buffers_for(tensors)
        step.summaries[WEIGHT.name] = copy_and_summarize(tensors, copies, step.due.histograms)
        if step.due.tensors:
            yield self.setup.selected.whole_tensors(WEIGHT, weights)

    def after_update(self, step: StepContext) -> Outputs:
        weights, copies, next_step = (
            self.setup.parameters.weights(),
            self._copies,
            step.row.step + 1,
        )
        # Reuse the buffer if the next step is sampled too: allocating it costs more than filling.
        if not self.is_due(next_step, self.setup.schedule.due(next_step)):
            self._copies = []
        keep = step.due.tensors or self.setup.options.gradlog_cosines
        tensors = list(weights.values())
        step.summaries[UPDATE.name] = summarize_change(tensors, copies, step.due.histograms, keep)
        self._has_updated = True
        if keep:
            step.updates = dict(zip(weights, copies, strict=True))
        if step.updates and step.due.tensors:
            yield self.setup.selected.whole_tensors(UPDATE, step.updates)

    def measurements(self, step: StepContext) -> Outputs:
        if not self._has_updated:
            return
        parameters = self.setup.parameters
        rows = self.setup.selected.rows(parameters.tensors)
        of_weights, of_updates = step.summary(WEIGHT.name), step.summary(UPDATE.name)
        yield rows.measurement(WEIGHT, of_weights, step.due.statistics)
        update = rows.measurement(UPDATE, of_updates, step.due.statistics)
        if step.due.statistics:
            is_trained = [
                tensor.requires_grad and name in parameters.optimized
                for name, tensor in parameters.tensors.items()
            ]
            update.stats["ratio"] = rows.ratios(
                of_updates.norms.values, of_weights.norms.values, np.array(is_trained)
            )
            step.overview["update_ratio"] = update.values("ratio", "group").get("model", math.nan)
        yield update

    def _buffers_for(self, tensors: list[Tensor]) -> list[Tensor]:
        form: list[object] = [(tensor.shape, tensor.device, tensor.dtype) for tensor in tensors]
        if form != self._form_of_copies or not self._copies:
            self._copies = []  # Frees the old ones before the new ones are made.
            self._copies, self._form_of_copies = buffers_like(tensors), form
        return self._copies
