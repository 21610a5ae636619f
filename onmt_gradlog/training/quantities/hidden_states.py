"""The states of a step's own first sentences, from its real pass."""

from ...capture.parameters import Parameters
from ...diagnose.advice import Advice
from ...diagnose.sample_rules import StateRules, attention_peaks
from ...measure.state_pools import StatePool
from ...store.writer import RunWriter
from ..quantity import Quantity, Sample


class Sentences(Quantity):
    name = "states"

    def __init__(self, parameters: Parameters, advice: Advice) -> None:
        self._parameters = parameters
        self._rules = StateRules(advice)

    def is_due(self, sample: Sample) -> bool:
        return sample.due.states

    def on_gradients(self, sample: Sample, writer: RunWriter) -> None:
        if sentences := sample.passes.sentences():
            step, pool = sample.row.step, StatePool(self._parameters.device)
            pool.add(sentences)
            measurement = pool.measurement()
            writer.write_sentences(step, "batch", sentences)
            writer.write_measurement(step, "state", measurement)
            peaks = list(attention_peaks(sentences))
            sample.findings += self._rules.after_states(step, measurement, peaks)
