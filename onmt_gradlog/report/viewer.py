"""The report's share of the sentences: as many as fit a fixed budget."""

import base64
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np

from ..errors import RunError
from ..records.rows import SATURATED_HIGH, SATURATED_LOW, SIGMOID_GATES, STATE_KINDS, Sentence
from ..store.folder import warn_damaged
from ..store.reader import Run
from .curves import numbers, spread

VIEWER_STEPS = 6
VIEWER_UNITS = 128
VIEWER_BYTES = 8_000_000
READ_SENTENCES = 64


def state_views(run: Run) -> dict[str, Any]:
    """`sentences` for the viewer, and each gate's `saturation` per unit."""
    steps = spread(run.state_steps, VIEWER_STEPS)
    ranked, saturation = [], []
    for step in steps:
        for source in STATE_KINDS:
            try:
                sentences = list(islice(run.sentences(step, source), READ_SENTENCES))
            except RunError as error:
                warn_damaged(str(error))
                continue
            if source == "batch" and (gates := _saturation(sentences)):
                saturation.append({"step": step, "gates": gates})
            room = VIEWER_BYTES
            for index, sentence in enumerate(sentences):
                if _size(sentence) <= room:  # No more than could ever be shown is kept.
                    room -= _size(sentence)
                    view = {"step": step, "source": source, "index": index, **_view(sentence)}
                    ranked.append((index, -step, _size(sentence), view))

    # Every step gets its first sentence before any gets a second, the latest step first.
    chosen, room = [], VIEWER_BYTES
    for _, _, size, view in sorted(ranked, key=lambda entry: entry[:2]):
        if size <= room:
            room -= size
            chosen.append(view)
    chosen.sort(key=lambda view: (view["step"], view["source"], view["index"]))
    return {"sentences": chosen, "saturation": saturation}


def _shown(name: str, state: Any) -> np.ndarray:
    return state.numpy() if name == "attention" else state.numpy()[:, :VIEWER_UNITS]


def _size(sentence: Sentence) -> int:
    tokens = sum(2 * len(ascii(token)) for token in sentence.src + sentence.tgt)
    return tokens + sum(100 + _shown(n, s).size * 16 // 3 for n, s in sentence.states.items())


def _view(sentence: Sentence) -> dict[str, Any]:
    states = {}
    for name, state in sentence.states.items():
        shown = _shown(name, state)
        data = base64.b64encode(shown.astype("<f4").tobytes()).decode()
        states[name] = {"shape": shown.shape, "units": state.shape[1], "data": data}
    return {"line": sentence.line, "src": sentence.src, "tgt": sentence.tgt, "states": states}


def _saturation(sentences: Iterable[Sentence]) -> dict[str, Any]:
    rows = defaultdict(list)
    for sentence in sentences:
        for name, state in sentence.states.items():
            if name.endswith(SIGMOID_GATES) and len(state):
                rows[name].append(state.numpy())
    gates = {name: np.concatenate(parts) for name, parts in rows.items()}
    return {
        name: {
            "low": numbers((gate < SATURATED_LOW).mean(axis=0).round(4)),
            "high": numbers((gate > SATURATED_HIGH).mean(axis=0).round(4)),
        }
        for name, gate in gates.items()
    }
