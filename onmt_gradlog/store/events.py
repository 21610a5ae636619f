"""TensorBoard events, built with tensorboardX and returned as bytes to append.

tensorboardX's own writer is not used: after a write error its thread dies, and every later
call blocks for ever.
"""

import functools
import html
import socket
import struct
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from tensorboardX import summary
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from ..records.rows import Finding
from ..records.statistics import STATISTICS, Histogram, Measurement

_CURVES = {statistic.name for statistic in STATISTICS if statistic.is_curve}
# HistogramProto's min, max, num, sum and sum_squares, each after the byte that names its field.
_FIVE_DOUBLES = struct.Struct("<" + "Bd" * 5)
_OVERVIEW = "0_overview"  # TensorBoard sorts its sections by name.


def file_name(launch_number: int) -> str:
    """TensorBoard reads files in the order of their names, even if opened in one second."""
    return f"events.out.tfevents.{int(time.time())}.{launch_number:04d}.{socket.gethostname()}"


def opening(first_step: int) -> bytes:
    """Tells TensorBoard to drop what earlier launches wrote from `first_step` on."""
    start = SessionLog(status=SessionLog.START)
    return _record(file_version="brain.Event:2") + _record(step=first_step, session_log=start)


def of_overview(step: int, values: Mapping[str, float]) -> bytes:
    rows = tuple(("", name) for name in values)
    return _scalars(step, (_OVERVIEW,), rows, np.array([list(values.values())], float))


def of_curves(step: int, kind: str, measurement: Measurement) -> bytes:
    stats = {f"{kind}_{s}": values for s, values in measurement.stats.items() if s in _CURVES}
    return _scalars(step, tuple(stats), measurement.rows, np.array(list(stats.values())))


def of_histograms(step: int, kind: str, histograms: Mapping[str, Histogram]) -> bytes:
    """Encoded here, since protobuf's own classes take arrays one Python number at a time."""
    values = []
    for name, (edges, counts, total, total_squares) in histograms.items():
        if len(counts):
            sums = _FIVE_DOUBLES.pack(
                9, edges[0], 17, edges[-1], 25, counts.sum(), 33, total, 41, total_squares
            )
            arrays = _field(6, edges[1:].tobytes()) + _field(7, counts.astype("<f8").tobytes())
            values.append(
                _field(1, _field(1, f"{kind}/{name}".encode()) + _field(5, sums + arrays))
            )
    return _record(_field(5, b"".join(values)), step=step)


def of_finding(finding: Finding) -> bytes:
    # The text tab renders Markdown and drops tags, so tokens such as <unk> go in escaped.
    head, _, rest = html.escape(finding.printable(), quote=False).partition("\n")
    text = f"<p>{head}</p>" + (f"<pre>{rest}</pre>" if rest else "")
    return _record(step=finding.step, summary=summary.text(f"findings/{finding.rule}", text))


def _scalars(
    step: int, sections: tuple[str, ...], rows: tuple[tuple[str, str], ...], values: np.ndarray
) -> bytes:
    """`values` has a row for each section, and NaN where there is no curve."""
    template, shown, places = _template(sections, rows, np.isnan(values).tobytes())
    encoded = template.copy()
    with np.errstate(over="ignore"):
        encoded[places] = values[shown].astype("<f4").view(np.uint8)
    return _record(encoded.tobytes(), step=step)


@functools.lru_cache(maxsize=16)
def _template(
    sections: tuple[str, ...], rows: tuple[tuple[str, str], ...], absent: bytes
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The same tags come step after step, so they are encoded once and only the values change.

    Returns the encoded event, which values it holds, and the places of their bytes.
    """
    shown = ~np.frombuffer(absent, bool).reshape(len(sections), len(rows))
    shown &= np.array(
        [level != "layer" for level, _ in rows], bool
    )  # One may share a group's name.
    tags = [f"{sections[section]}/{rows[row][1]}" for section, row in np.argwhere(shown)]
    values = [Summary.Value(tag=tag, simple_value=0) for tag in tags]
    encoded = Event(summary=Summary(value=values)).SerializeToString()
    # The entries come last, and each ends in its float.
    sizes = np.array([Summary(value=[value]).ByteSize() for value in values], int)
    ends = len(encoded) - sizes.sum() + sizes.cumsum()
    return np.frombuffer(encoded, np.uint8), shown, (ends[:, None] + np.arange(-4, 0)).ravel()


def _field(number: int, content: bytes) -> bytes:
    """A protobuf field with a length: its key, that length in groups of 7 bits, and its content."""
    head, length = [number << 3 | 2], len(content)
    while length > 127:
        head.append(length & 127 | 128)
        length >>= 7
    return bytes([*head, length]) + content


def _record(more: bytes = b"", **fields: Any) -> bytes:
    """`more` is further fields, already encoded: protobuf merges messages that are joined."""
    data = Event(wall_time=time.time(), **fields).SerializeToString() + more
    parts = struct.pack("<Q", len(data)), data
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
