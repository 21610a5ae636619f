"""What the parameter-shaped quantities share: which parameters are recorded, and how."""

from collections.abc import Iterable, Mapping

from torch import Tensor

from ..capture.parameters import Parameters
from ..datatypes.measurements import Measurement
from ..measure.parameter_rows import Outline
from ..measure.summaries import Summaries
from ..options import Options
from ..store.tensor_files import dense_size
from ..store.writer import RunWriter
from .quantity import Sample


class Chosen:
    """Parameters that are not chosen still count in their groups and layers."""

    def __init__(self, parameters: Parameters, options: Options) -> None:
        self.parameters = parameters
        self._options = options
        self._room_asked_at: int | None = None
        self.refresh()

    def refresh(self) -> None:
        parameters, options = self.parameters, self._options
        included = parameters.matching(options.gradlog_include or ["*"])
        self.names = set(included).difference(parameters.matching(options.gradlog_exclude))
        self._outlines: list[Outline] = []

    def outline(self, present: Iterable[str]) -> Outline:
        names, parameters = tuple(present), self.parameters
        for outline in self._outlines:
            if outline.names == names:
                return outline
        outline = Outline(names, parameters.groups, parameters.layers, parameters.gates, self.names)
        self._outlines = [outline, *self._outlines[:1]]  # The weights' and the gradients'.
        return outline

    def measurement(self, sample: Sample, names: Iterable[str], found: Summaries) -> Measurement:
        return self.outline(names).measurement(found, sample.due.statistics)

    def bytes_per_step(self) -> int:
        kinds = 2 * (self._options.log_gradients + self._options.log_updates)
        return kinds * dense_size(self._of(self.parameters.tensors).values())

    def write(
        self,
        sample: Sample,
        writer: RunWriter,
        kind: str,
        measurement: Measurement | None,
        tensors: Mapping[str, Tensor],
    ) -> None:
        step = sample.row.step
        if sample.due.tensors and self._room_asked_at != step:  # All of a step's tensors, or none.
            self._room_asked_at = step
            writer.has_room(self.bytes_per_step())
        if measurement:
            writer.write_measurement(step, kind, measurement)
        if sample.due.tensors:
            writer.write_tensors(step, kind, self._of(tensors))

    def _of(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in tensors.items() if name in self.names}
