"""TensorBoard events, built with tensorboardX and returned as bytes to append.

tensorboardX's own writer is not used: after a write error its thread dies, and every later
call blocks for ever.
"""

import functools
import html
import socket
import struct
import time
from collections.abc import Iterable, Mapping
from typing import Any, get_type_hints

import numpy as np
from tensorboardX import summary
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from ..datatypes.measurements import PARAMETER_KINDS, Histograms, Measurement
from ..datatypes.rows import Finding, StepRow

# Field numbers: Event.summary, Summary.value, Value.histo, and HistogramProto's two arrays.
_EVENT_SUMMARY, _VALUE, _HISTOGRAM, _LIMITS, _COUNTS = 5, 1, 5, 6, 7
# What comes before each of its doubles: min, max, num, sum and sum_squares.
_FACT_KEYS = [field << 3 | 1 for field in range(1, 6)]
_OVERVIEW = "0_overview"  # TensorBoard sorts its sections by name.


def file_name(launch_number: int) -> str:
    """TensorBoard reads files in the order of their names, even if opened in one second."""
    return f"events.out.tfevents.{int(time.time())}.{launch_number:04d}.{socket.gethostname()}"


def opening(first_step: int) -> bytes:
    """Tells TensorBoard to drop what earlier launches wrote from `first_step` on."""
    start = SessionLog(status=SessionLog.START)
    return _record(file_version="brain.Event:2") + _record(step=first_step, session_log=start)


def of_step(step: int, summaries: Iterable[bytes]) -> bytes:
    """One event from those of the functions below: protobuf merges messages that are joined."""
    joined = b"".join(summaries)
    return _record(_head(_EVENT_SUMMARY, len(joined)) + joined, step=step)


def overview(values: Mapping[str, float]) -> bytes:
    rows = tuple(("", name) for name in values)
    return _scalars((_OVERVIEW,), rows, np.array([list(values.values())], float))


def validation(metrics: Mapping[str, float]) -> bytes:
    """A metric that is named like a curve of training, such as `loss`, gets a tag of its own."""
    taken = {*get_type_hints(StepRow), "update_ratio"}
    return overview(
        {f"validation/{name}" if name in taken else name: value for name, value in metrics.items()}
    )


def curves(measurement: Measurement) -> bytes:
    kind = measurement.kind
    stats = {
        f"{kind.name}_{s}": measurement.stats[s] for s in kind.curves if s in measurement.stats
    }
    values = np.array(list(stats.values())).reshape(len(stats), len(measurement.rows))
    if (
        kind.name in PARAMETER_KINDS
    ):  # Their layers get no curve, since one may be named as a group.
        values[:, [level == "layer" for level, _ in measurement.rows]] = np.nan
    return _scalars(tuple(stats), measurement.rows, values)


def histograms(kind: str, found: Histograms) -> bytes:
    """Encoded here, since protobuf's own classes take arrays one Python number at a time."""
    ends = found.sizes.cumsum()
    facts = np.empty((len(ends), 5), [("key", "u1"), ("value", "<f8")])
    facts["key"], facts["value"][:, 2:] = _FACT_KEYS, found.totals
    facts["value"][:, 0], facts["value"][:, 1] = found.edges[[ends - found.sizes, ends - 1]]
    edges, counts = found.edges.tobytes(), found.counts.astype("<f8").tobytes()
    parts: list[bytes] = []
    at = counts_at = 0
    for tag, own, size in zip(
        _tags(kind, found.names),
        facts.view("V45").ravel().tolist(),
        found.sizes.tolist(),
        strict=True,
    ):
        if length := 8 * (size - 1):
            outer, inner, for_limits, for_counts = _histogram_heads(len(tag), length)
            parts += outer, tag, inner, own, for_limits, edges[at + 8 : at + 8 + length]
            parts += for_counts, counts[counts_at : counts_at + length]
        at, counts_at = at + 8 + length, counts_at + length
    return b"".join(parts)


def finding(found: Finding) -> bytes:
    # The text tab renders Markdown and drops tags, so tokens such as <unk> go in escaped.
    head, _, rest = html.escape(found.printable(), quote=False).partition("\n")
    text = f"<p>{head}</p>" + (f"<pre>{rest}</pre>" if rest else "")
    return bytes(summary.text(f"findings/{found.rule}", text).SerializeToString())


def _scalars(
    sections: tuple[str, ...], rows: tuple[tuple[str, str], ...], values: np.ndarray
) -> bytes:
    """`values` has a row for each section, and NaN where there is no curve."""
    template, shown, places = _template(sections, rows, np.isnan(values).tobytes())
    encoded = template.copy()
    with np.errstate(over="ignore"):
        encoded[places] = values[shown].astype("<f4").view(np.uint8)
    return encoded.tobytes()


@functools.lru_cache(maxsize=16)
def _template(
    sections: tuple[str, ...], rows: tuple[tuple[str, str], ...], absent: bytes
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The same tags come step after step, so they are encoded once and only the values change.

    Returns the encoded summary, which values it holds, and the places of their bytes.
    """
    shown = ~np.frombuffer(absent, bool).reshape(len(sections), len(rows))
    tags = [f"{sections[section]}/{rows[row][1]}" for section, row in np.argwhere(shown)]
    entries = [
        Summary(value=[Summary.Value(tag=tag, simple_value=0)]).SerializeToString() for tag in tags
    ]
    ends = np.cumsum([len(entry) for entry in entries], dtype=int)  # Each ends in its float.
    encoded = np.frombuffer(b"".join(entries), np.uint8)
    return encoded, shown, (ends[:, None] + np.arange(-4, 0)).ravel()


@functools.lru_cache(maxsize=16)
def _tags(kind: str, names: tuple[str, ...]) -> list[bytes]:
    return [Summary.Value(tag=f"{kind}/{name}").SerializeToString() for name in names]


@functools.cache
def _histogram_heads(tag: int, array: int) -> tuple[bytes, ...]:
    """What comes before a value, its histogram, its limits and its counts, given their sizes."""
    for_limits, for_counts = _head(_LIMITS, array), _head(_COUNTS, array)
    size = 9 * len(_FACT_KEYS) + len(for_limits) + len(for_counts) + 2 * array
    inner = _head(_HISTOGRAM, size)
    return _head(_VALUE, tag + len(inner) + size), inner, for_limits, for_counts


def _head(field: int, length: int) -> bytes:
    """Of a protobuf field with a length: its key, and that length in groups of 7 bits."""
    head = [field << 3 | 2]
    while length > 127:
        head.append(length & 127 | 128)
        length >>= 7
    return bytes([*head, length])


def _record(more: bytes = b"", **fields: Any) -> bytes:
    """`more` is further fields, already encoded."""
    data = Event(wall_time=time.time(), **fields).SerializeToString() + more
    length = struct.pack("<Q", len(data))
    return b"".join((length, _checksum(length), data, _checksum(data)))


def _checksum(data: bytes) -> bytes:
    return struct.pack("<I", masked_crc32c(data))
