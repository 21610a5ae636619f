"""One copy of `grad`, which serves this step's `cosine_grad` and the next's `cosine_prev`."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ...datatypes.measurements import Measurement
from ...measure.statistics import dots
from ...measure.summaries import Norms
from ...measure.values import buffers_like, dense
from ...options import Options
from ...store.writer import RunWriter
from ..quantity import Quantity, Sample
from ..selected_parameters import Chosen


class GradientCopy(Quantity):
    name = "cosines"

    def __init__(self, options: Options, chosen: Chosen) -> None:
        self._options = options
        self._chosen = chosen
        self.step: int | None = None
        self._copies: dict[str, Tensor] = {}
        self._norms: dict[str, float] = {}

    def is_due(self, sample: Sample) -> bool:
        return bool(self._copies) or self._is_wanted(sample)

    def on_gradients(self, sample: Sample, writer: RunWriter) -> None:
        gradients, self.step = sample.gradients, None
        if list(self._copies) != list(gradients) or not self._is_wanted(sample):
            self._copies = {}
        if gradients and self._is_wanted(sample):
            tensors = dense(gradients.values())
            self._copies = self._copies or dict(zip(gradients, buffers_like(tensors), strict=True))
            torch._foreach_copy_(list(self._copies.values()), tensors)
            self._norms = dict(zip(gradients, sample.norms.values.tolist(), strict=True))
            self.step = sample.row.step

    def cosines(self, of: Measurement, tensors: Mapping[str, Tensor], norms: Norms) -> np.ndarray:
        """For each row, between `tensors` and the copy. One that is absent counts as zero."""
        shared = [name for name in tensors if name in self._copies]
        products = dots([tensors[name] for name in shared], [self._copies[name] for name in shared])
        outline = self._chosen.outline(self._chosen.parameters.tensors)
        by_name = (
            dict(zip(shared, products, strict=True)),
            dict(zip(tensors, norms.values, strict=True)),
        )
        columns = (
            np.array([own.get(n, 0.0) for n in outline.names]) for own in (*by_name, self._norms)
        )
        by_row = dict(zip(outline.rows, outline.cosines(*columns), strict=True))
        return np.array([by_row.get(row, np.nan) for row in of.rows])

    def _is_wanted(self, sample: Sample) -> bool:
        options = self._options
        return (options.log_updates and sample.due.statistics) or (
            options.log_gradients and sample.next_due.statistics
        )
