"""The rules that need no history, and so can judge the trace of one checkpoint."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from ..capture.parameters import Parameters
from ..datatypes.measurements import Measurement
from ..datatypes.rows import Finding, StepRow
from ..datatypes.states import Sentence
from ..measure.statistics import norms
from ..util.messages import listed
from .advice import Advice
from .parameter_rules import vanished, vanishing
from .sample_rules import Peak, StateRules, attention_peaks

# A guess among a million words costs 14 nats.
WRECKED_LOSS = 50


class CheckpointRules:
    def __init__(self, step: int, config: Mapping[str, Any]) -> None:
        self._step = step
        self._advice = Advice(config)
        self._peaks: list[Peak] = []

    def add(self, sentences: Iterable[Sentence]) -> None:
        peaks = [*self._peaks, *attention_peaks(sentences)]
        self._peaks = sorted(peaks, key=lambda peak: (not math.isnan(peak[0]), peak[0]))[:4]

    def findings(
        self, parameters: Parameters, row: StepRow, states: Measurement
    ) -> Iterator[Finding]:
        step, gradients = self._step, parameters.gradients()
        cure = f"Go back to an earlier checkpoint, and {self._advice.smaller_steps()}."
        for what, names in (
            ("weights", _nonfinite(parameters.tensors)),
            ("states", [name for name, n in states.values("nonfinite", "state").items() if n]),
            ("gradients", _nonfinite(gradients)),
        ):
            if names:
                message = f"NaN or infinite values in these {what}: {listed(names)}. {cure}"
                yield Finding("nonfinite", step, names[0], message)
                return
        if row.loss > WRECKED_LOSS:
            message = f"The loss is {row.loss:.3g} per token, far worse than a blind guess. {cure}"
            yield Finding("diverging", step, "loss", message)
        found = dict(zip(gradients, norms(list(gradients.values())).values.tolist(), strict=True))
        if rms := vanished(parameters.tensors, found, row.grad_norm):
            yield vanishing(step, "From these sentences", rms, row.grad_norm, self._advice)
        yield from StateRules(self._advice, patience=1).after_states(step, states, self._peaks)


def _nonfinite(tensors: Mapping[str, Tensor]) -> list[str]:
    counts = norms(list(tensors.values())).nonfinite
    return [name for name, count in zip(tensors, counts, strict=True) if count]
