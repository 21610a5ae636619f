"""Statistics of hidden states, pooled over the real tokens of any number of sentences."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch

from ..datatypes.measurements import Measurement
from ..datatypes.rows import EncoderFlowRow, FlowRow
from ..datatypes.states import (
    ATTENTION,
    DECODER,
    ENCODER,
    SATURATED_HIGH,
    SATURATED_LOW,
    Sentence,
    StateKey,
)
from .histogram import histograms
from .statistics import summarize
from .summaries import COUNT, STATS, Summaries


class StatePool:
    """Keeps sums only, so that a stream of sentences needs no memory."""

    def __init__(self, device: torch.device) -> None:
        self._fused = device.type == "cpu"
        self._places: dict[str, int] = {}
        self._summaries = Summaries.empty(0, bins=True)
        self._saturated: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        self._entropy = 0.0
        self._attention_rows = 0

    def add(self, sentences: Iterable[Sentence]) -> None:
        parts: dict[str, list[np.ndarray]] = {name: [] for name in self._places}
        keys: dict[str, StateKey] = {}
        for sentence in sentences:
            keys |= sentence.state_keys
            for name, state in sentence.states.items():
                parts.setdefault(name, []).append(state.numpy())
        pooled = [np.concatenate(own or [np.zeros(0, "f")], axis=None) for own in parts.values()]
        found = summarize(list(map(torch.from_numpy, pooled)), bins=True, fused=self._fused)
        if self._places:
            new = Summaries.empty(len(parts) - len(self._places), bins=True)
            found |= Summaries.stacked([self._summaries, new])
        self._summaries, self._places = found, {name: place for place, name in enumerate(parts)}

        for name, values in zip(parts, pooled, strict=True):
            if name in keys and keys[name].saturates:
                ends = values < SATURATED_LOW, values > SATURATED_HIGH
                self._saturated[name] += [np.count_nonzero(end) for end in ends]
        for attention in parts.get(ATTENTION.name, ()):
            rows = attention[np.isfinite(attention).all(axis=1)].astype(np.float64)
            self._entropy -= (rows[rows > 0] * np.log(rows[rows > 0])).sum()
            self._attention_rows += len(rows)

    def measurement(self) -> Measurement:
        stats = dict(zip(STATS, self._summaries.stats(), strict=True))
        count = self._summaries.table[:, COUNT]
        count = np.where(count, count, np.nan)
        stats["rms"] = stats.pop("norm") / np.sqrt(count)
        ends = np.array([self._saturated.get(name, (np.nan, np.nan)) for name in self._places])
        stats["saturated_low"], stats["saturated_high"] = ends.reshape(-1, 2).T / count
        stats["entropy"] = np.full(len(count), np.nan)
        if self._attention_rows:
            stats["entropy"][self._places[ATTENTION.name]] = self._entropy / self._attention_rows
        return Measurement(
            tuple(("state", name) for name in self._places),
            stats,
            histograms(tuple(self._places), self._summaries),
        )


class FlowPool:
    """Gradient flow by lag (Pascanu et al., 2013), averaged over sentences."""

    def __init__(self) -> None:
        self._sums: dict[tuple[StateKey, int], float] = defaultdict(float)
        self._counts: dict[tuple[StateKey, int], int] = defaultdict(int)

    def add(self, sentences: Iterable[Sentence]) -> None:
        """Takes `dh` and `dc` under the loss of each sentence's last word before `</s>`."""
        for sentence in sentences:
            for name, state in sentence.states.items() if len(sentence.tgt) > 1 else ():
                key, norms = sentence.state_keys[name], state.double().norm(dim=1).tolist()
                read = norms[:-1] if key.module == DECODER else norms
                for lag, norm in enumerate(read if key.reverse else reversed(read)):
                    self._sums[key, lag] += norm
                    self._counts[key, lag] += 1

    def rows(self) -> dict[str, list[FlowRow | EncoderFlowRow]]:
        """By side."""
        rows: dict[str, list[FlowRow | EncoderFlowRow]] = {DECODER: [], ENCODER: []}
        for (key, lag), count in self._counts.items():
            assert key.layer is not None
            rest = key.signal, lag, self._sums[key, lag] / count, count
            direction = "reverse" if key.reverse else "forward"
            rows[key.module].append(
                FlowRow(key.layer, *rest)
                if key.module == DECODER
                else EncoderFlowRow(key.layer, direction, *rest)
            )
        return {side: sorted(own) for side, own in rows.items()}
