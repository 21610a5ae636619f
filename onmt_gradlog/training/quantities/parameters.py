"""The four parameter-shaped kinds, at the moments of a step when each can be seen."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ...capture.parameters import Parameters
from ...measure.histogram import count_bins
from ...measure.parameters import Extra, Reading, cosines, gate_norms, ratios
from ...measure.pieces import piece_size
from ...measure.statistics import dots, norms, summarize_parts
from ...options import Options
from ..schedule import Due, Schedule
from ...store.tensor_files import dense_size
from ...store.writer import RunWriter


def select(parameters: Parameters, options: Options) -> list[str]:
    excluded = set(parameters.matching(options.gradlog_exclude))
    included = parameters.matching(options.gradlog_include or ["*"])
    return [name for name in included if name not in excluded]


class Sampler:
    """In each step call `see_gradients`, then `see_weights`, `see_applied` and `see_updates`."""

    def __init__(
        self, parameters: Parameters, options: Options, schedule: Schedule, writer: RunWriter
    ) -> None:
        self._parameters = parameters
        self._options = options
        self._schedule = schedule
        self._writer = writer
        self._selected = set(select(parameters, options))
        self._gates = {n: gates for n, gates in parameters.gates.items() if n in self._selected}
        self._step = 0
        self._due = Due(False, False, False)
        self._gradient_reading: Reading | None = None
        self._weight_reading: Reading | None = None
        self._weight_copy: dict[str, Tensor] = {}
        self._gradient_copy: dict[str, Tensor] = {}
        self._gradient_copy_norms: dict[str, float] = {}

    def see_gradients(self, step: int, gradients: Mapping[str, Tensor]) -> Reading | None:
        """Returns the reading if it took one, which saves the guard its own."""
        options = self._options
        self._step, self._due = step, self._schedule.parameters(step)
        if self._due.tensors:  # All of a step's tensors, or none.
            kinds = 2 * (options.log_gradients + options.log_updates)
            self._writer.has_room(kinds * dense_size(self._chosen(self._parameters.tensors)))
        reading = self._gradient_reading = None
        if options.log_gradients:
            reading = self._gradient_reading = self._read(gradients)
            extras = {}
            if reading and self._due.statistics and self._gradient_copy:
                extras["cosine_prev"] = self._cosines(gradients, reading, sign=1)
            self._write("grad", gradients, reading, extras)
        if options.gradlog_cosines:
            self._copy_gradients(gradients, reading)
        return reading

    def see_applied(self, gradients: Mapping[str, Tensor], factor: float | None) -> None:
        """`factor` is given if the gradients are known to be `grad` times that one number."""
        if self._options.log_gradients:
            known = self._gradient_reading
            reading = known.scaled(factor) if known and factor else self._read(gradients)
            self._write("applied_grad", gradients, reading, {})

    def see_weights(self) -> None:
        if self._options.log_updates and any(self._due):
            weights = self._parameters.tensors
            self._weight_copy = self._weight_copy or {n: _buffer(w) for n, w in weights.items()}
            self._weight_reading = self._fill_and_read(lambda copy, weight: copy.copy_(weight))
            self._write("weight", weights, self._weight_reading, {})

    def see_updates(self) -> Extra:
        """Returns the update ratios, if this step measured them."""
        extras: dict[str, Extra] = {"ratio": {}}
        if self._options.log_updates and any(self._due):
            updates = self._weight_copy
            reading = self._fill_and_read(lambda copy, weight: torch.sub(weight, copy, out=copy))
            if reading and self._weight_reading and self._due.statistics:
                below = self._weight_reading.norms()
                extras["ratio"] = ratios(self._parameters.groups, reading.norms(), below)
                if self._gradient_copy:
                    extras["cosine_grad"] = self._cosines(updates, reading, sign=-1)
            self._write("update", updates, reading, extras)
            # Fresh pages cost more than the copy, so keep the buffer if it is needed at once.
            if not any(self._schedule.parameters(self._step + 1)):
                self._weight_copy = {}
        return extras["ratio"]

    def _read(self, tensors: Mapping[str, Tensor]) -> Reading | None:
        if not (self._due.statistics or self._due.histograms):
            return None
        return Reading.of(tensors, self._selected, self._due.histograms)

    def _fill_and_read(self, fill: Callable[[Tensor, Tensor], Tensor]) -> Reading | None:
        """Fills the weights' copy piece by piece, and reads each piece while it is in cache."""
        weights, copies = self._parameters.tensors, self._weight_copy
        summaries = summarize_parts(
            (name, fill(*pair))
            for name, copy in copies.items()
            for pair in zip(_split(copy), _split(weights[name]), strict=True)
        )
        if not (self._due.statistics or self._due.histograms):
            return None
        return Reading(summaries, count_bins(copies) if self._due.histograms else {})

    def _write(
        self,
        kind: str,
        tensors: Mapping[str, Tensor],
        reading: Reading | None,
        extras: Mapping[str, Extra],
    ) -> None:
        if reading:
            wanted = extras if self._due.statistics else None
            measurement = reading.measurement(self._parameters.groups, self._selected, wanted)
            if kind == "grad" and self._due.statistics:
                measurement.scalars += gate_norms(tensors, self._gates)
            self._writer.write_measurement(self._step, kind, measurement)
        if self._due.tensors:
            self._writer.write_tensors(self._step, kind, self._chosen(tensors))

    def _chosen(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in tensors.items() if name in self._selected}

    def _cosines(self, tensors: Mapping[str, Tensor], reading: Reading, sign: int) -> Extra:
        copy = self._gradient_copy
        products = dots({name: (t, copy[name]) for name, t in tensors.items() if name in copy})
        signed = {name: sign * product for name, product in products.items()}
        return cosines(self._parameters.groups, signed, reading.norms(), self._gradient_copy_norms)

    def _copy_gradients(self, gradients: Mapping[str, Tensor], reading: Reading | None) -> None:
        """One copy serves this step's `cosine_grad` and the next step's `cosine_prev`."""
        options, next_due = self._options, self._schedule.parameters(self._step + 1)
        if not (
            (options.log_updates and self._due.statistics)
            or (options.log_gradients and next_due.statistics)
        ):
            self._gradient_copy = {}
            return
        old = self._gradient_copy
        self._gradient_copy = {
            name: (old[name] if name in old else _buffer(grad)).copy_(grad.detach().to_dense())
            for name, grad in gradients.items()
        }
        self._gradient_copy_norms = (
            reading.norms() if reading else {n: v.value for n, v in norms(gradients).items()}
        )


def _buffer(like: Tensor) -> Tensor:
    """Dense, contiguous, and fp32 or wider."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    return torch.empty(like.shape, dtype=dtype, device=like.device)


def _split(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.detach().reshape(-1).split(piece_size(tensor))
