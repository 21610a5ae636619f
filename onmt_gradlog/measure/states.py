"""Statistics of hidden states, pooled over the real tokens of any number of sentences."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from ..records.rows import (
    SATURATED_HIGH,
    SATURATED_LOW,
    SIGMOID_GATES,
    FlowRow,
    Measurement,
    Scalars,
    Sentence,
)
from .histogram import count_bins, to_histogram
from .statistics import Summary, summarize


class StatePool:
    """Keeps sums only, so that a stream of sentences needs no memory."""

    def __init__(self) -> None:
        self._summaries: dict[str, Summary] = defaultdict(Summary)
        self._bins: dict[str, np.ndarray] = {}
        self._saturated: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        self._entropy = 0.0
        self._attention_rows = 0

    def add(self, sentences: Iterable[Sentence]) -> None:
        parts = defaultdict(list)
        for sentence in sentences:
            for name, state in sentence.states.items():
                parts[name].append(state.reshape(-1))
                if name == "attention":
                    rows = state.numpy().astype(np.float64)
                    rows = rows[np.isfinite(rows).all(axis=1)]
                    self._entropy -= (rows[rows > 0] * np.log(rows[rows > 0])).sum()
                    self._attention_rows += len(rows)
        pooled = {name: torch.cat(states) for name, states in parts.items()}
        for name, summary in summarize(pooled).items():
            self._summaries[name] += summary
        for name, bins in count_bins(pooled).items():
            self._bins[name] = self._bins.get(name, 0) + bins
            if name.endswith(SIGMOID_GATES):
                gate = pooled[name].numpy()
                self._saturated[name] += (gate < SATURATED_LOW).sum(), (gate > SATURATED_HIGH).sum()

    def measurement(self) -> Measurement:
        result = Measurement()
        for name, summary in self._summaries.items():
            stats = summary.stats()
            if summary.count:
                stats["rms"] = stats.pop("norm") / math.sqrt(summary.count)
                if name in self._saturated:
                    low, high = (self._saturated[name] / summary.count).tolist()
                    stats |= {"saturated_low": low, "saturated_high": high}
                if name == "attention" and self._attention_rows:
                    stats["entropy"] = float(self._entropy / self._attention_rows)
            result.scalars.append(Scalars("state", name, stats))
            result.histograms[name] = to_histogram(self._bins[name], summary)
        return result


class FlowPool:
    """Gradient flow by lag (Pascanu et al., 2013), averaged over sentences."""

    def __init__(self) -> None:
        self._sums: dict[tuple[int, str, int], float] = defaultdict(float)
        self._counts: dict[tuple[int, str, int], int] = defaultdict(int)

    def add(self, sentences: Sequence[Sentence]) -> None:
        """Takes the decoder's `dh` and `dc` under the loss of the last word before `</s>`."""
        for sentence in sentences:
            for name, state in sentence.states.items():
                _, layer, signal = name.split(".")
                by_position = np.linalg.norm(state.numpy()[:-1].astype(np.float64), axis=1)
                for lag, norm in enumerate(by_position[::-1].tolist()):
                    self._sums[int(layer[1:]), signal, lag] += norm
                    self._counts[int(layer[1:]), signal, lag] += 1

    def rows(self) -> list[FlowRow]:
        return [
            FlowRow(*key, self._sums[key] / count, count)
            for key, count in sorted(self._counts.items())
        ]
