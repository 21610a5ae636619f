"""An experiment that tells a learning rate which is too low from other reasons for a stall."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ...analysis.wrong_sources import summed_losses
from ...diagnose.facts import UpdateMargin
from ..quantity import Outputs, Quantity, Setup, StepContext
from ..schedule import Due

FACTORS = (0.25, 1, 4, 16, 64, 256, 1024, 4096)


class UpdateTrial(Quantity):
    """Tries a step's update at several sizes, on that step's own batch. A rule must ask for it."""

    name = "the trial of larger updates"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._before: list[Tensor] = []

    def is_due(self, step: int, due: Due) -> bool:
        return UpdateMargin in self.setup.requests

    def before_update(self, step: StepContext) -> Outputs:
        self._before = []
        if step.is_healthy:
            self.setup.requests.discard(UpdateMargin)
            first = step.passes.micro_batches[:1]
            if any(one.can_run_again and len(one.lines().target_ids) for one in first):
                self._before = [weight.detach().clone() for weight in self._weights()]
        return ()

    def after_update(self, step: StepContext) -> Outputs:
        before, self._before = self._before, []
        if not before:
            return

        def loss_at(factor: float) -> float:
            with _moved(self._weights(), before, factor):
                model = self.setup.parameters.model
                return float(summed_losses(model, step.passes.micro_batches[0]).sum())

        # An update that is too small to measure must not count as harmful, for its rounding.
        start, margin = loss_at(0) * (1 + 1e-4), 0.0
        for factor in FACTORS:
            if not loss_at(factor) <= start:
                break
            margin = factor
        yield UpdateMargin(margin)

    def _weights(self) -> list[Tensor]:
        return [p for p in self.setup.parameters.optimized.values() if p.requires_grad]


@contextmanager
def _moved(weights: Sequence[Tensor], before: Sequence[Tensor], factor: float) -> Iterator[None]:
    """Each parameter points to other values for a while. Its true ones are never written to."""
    true_values = [weight.data for weight in weights]
    try:
        for weight, start in zip(weights, before, strict=True):
            weight.data = torch.lerp(start, weight.data, factor)
        yield
    finally:
        for weight, values in zip(weights, true_values, strict=True):
            weight.data = values
