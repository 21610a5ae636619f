"""`weight` and `update`, which is measured from the weights themselves."""

import math

import numpy as np
from torch import Tensor

from ...datatypes.measurements import Measurement
from ...diagnose.advice import Advice
from ...diagnose.sample_rules import UpdateRules
from ...measure.statistics import copy_and_summarize, summarize_change
from ...measure.values import buffers_like
from ...store.writer import RunWriter
from ..quantity import Quantity, Sample
from ..selected_parameters import Chosen
from .cosines import GradientCopy


class Updates(Quantity):
    name = "updates"

    def __init__(self, chosen: Chosen, gradient_copy: GradientCopy, advice: Advice) -> None:
        self._chosen = chosen
        self._gradient_copy = gradient_copy
        self._rules = UpdateRules(advice)
        self._copies: list[Tensor] = []
        self._form: list[object] = []

    def is_due(self, sample: Sample) -> bool:
        if not sample.due.parameters:  # Fresh pages cost more than the copy, so it stays till now.
            self._copies = []
        return sample.due.parameters

    def before_update(self, sample: Sample, writer: RunWriter) -> None:
        weights = self._chosen.parameters.tensors
        tensors = list(weights.values())
        form: list[object] = [(t.shape, t.device, t.dtype) for t in tensors]
        if form != self._form or not self._copies:
            self._form = form
            self._copies = []  # Before the new ones are made.
            self._copies = buffers_like(tensors)
        summaries = copy_and_summarize(tensors, self._copies, sample.due.histograms)
        self._weight_norms = summaries.norms
        measurement = self._chosen.measurement(sample, weights, summaries)
        self._chosen.write(sample, writer, "weight", measurement, weights)

    def after_update(self, sample: Sample, writer: RunWriter) -> None:
        chosen, due, copies = self._chosen, sample.due, self._copies
        if not sample.next_due.parameters:
            self._copies = []
        weights = chosen.parameters.tensors
        has_cosines = due.statistics and self._gradient_copy.step == sample.row.step
        summaries = summarize_change(
            list(weights.values()), copies, due.histograms, keep=due.tensors or has_cosines
        )
        updates = dict(zip(weights, copies, strict=True))
        measurement = chosen.measurement(sample, weights, summaries)
        if due.statistics:
            norms = summaries.norms
            held = chosen.parameters.optimized
            is_trained = np.array([name in held and held[name].requires_grad for name in weights])
            ratios = chosen.outline(weights).ratios(
                norms.values, self._weight_norms.values, is_trained
            )
            measurement.stats["ratio"] = ratios
            if has_cosines:
                cosines = self._gradient_copy.cosines(measurement, updates, norms)
                measurement.stats["cosine_grad"] = -cosines
            self._judge(sample, measurement)
        chosen.write(sample, writer, "update", measurement, updates)

    def _judge(self, sample: Sample, measurement: Measurement) -> None:
        whole = sample.overview["update_ratio"] = measurement.values("ratio", "group").get(
            "model", math.nan
        )
        if sample.is_healthy:
            weights, ratios = (
                self._chosen.parameters.tensors,
                measurement.values("ratio", "parameter"),
            )
            matrices = {name: ratio for name, ratio in ratios.items() if weights[name].dim() > 1}
            sample.findings += self._rules.after_update(sample.row.step, matrices, whole)
