"""States for other tools. Both formats are written one sentence at a time."""

import json
import re
import zipfile
from collections import Counter
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np

from ..errors import UsageError
from ..util.messages import listed
from ..records.rows import Sentence


def write_npz(sentences: Sequence[Sentence], file: BinaryIO) -> None:
    """Arrays "<i>/src", "<i>/tgt" and "<i>/<state>" for sentence i; none needs pickle."""
    with zipfile.ZipFile(file, "w") as archive:
        for index, sentence in enumerate(sentences):
            arrays = {"src": np.array(sentence.src, str), "tgt": np.array(sentence.tgt, str)}
            arrays |= {name: state.numpy() for name, state in sentence.states.items()}
            for name, array in arrays.items():
                with archive.open(f"{index}/{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)


def write_neurox(
    sentences: Sequence[Sentence], file: BinaryIO, side: str | None, signal: str
) -> None:
    """A dataset [layers, tokens, units] per sentence, with both directions side by side."""
    try:
        import h5py
    except ImportError:
        raise UsageError("the neurox format needs h5py: pip install h5py") from None

    names = list(sentences[0].states)
    side = side or ("encoder" if any(name.startswith("encoder.") for name in names) else "decoder")
    layers = _layers(names, side, signal)
    indices: dict[str, str] = {}
    occurrences: Counter[str] = Counter()
    with h5py.File(file, "w") as archive:
        for index, sentence in enumerate(sentences):
            archive[str(index)] = np.stack(
                [np.hstack([sentence.states[name].numpy() for name in layer]) for layer in layers]
            )
            key = text = " ".join(sentence.src if side == "encoder" else sentence.tgt)
            occurrences[text] += 1
            while key in indices:
                key = f"{text} (Occurrence {occurrences[text]})"
                occurrences[text] += key in indices
            indices[key] = str(index)
        archive.create_dataset(
            "sentence_to_index", data=[json.dumps(indices)], dtype=h5py.string_dtype()
        )


def _layers(names: list[str], side: str, signal: str) -> list[list[str]]:
    """The state names of each layer from the bottom up, forward before reverse."""
    if signal == "output" and f"{side}.output" in names:
        return [[f"{side}.output"]]
    layers: dict[int, list[str]] = {}
    for name in sorted(names):
        if match := re.fullmatch(rf"{side}\.l(\d+)(_reverse)?\.{re.escape(signal)}", name):
            layers.setdefault(int(match[1]), []).append(name)
    if not layers:
        raise UsageError(
            f"this run has no {side} signal {signal}; choose -side and -signal from {listed(names)}"
        )
    if len({len(layer) for layer in layers.values()}) > 1:
        raise UsageError(f"the {side}'s layers were recorded in different directions; use npz")
    return [layers[number] for number in sorted(layers)]
