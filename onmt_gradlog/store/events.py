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
    event = Event()
    for name, (edges, counts, total, total_squares) in histograms.items():
        if len(counts):
            histogram, limits = event.summary.value.add(tag=f"{kind}/{name}").histo, edges.tolist()
            histogram.min, histogram.max, histogram.num = limits[0], limits[-1], counts.sum()
            histogram.sum, histogram.sum_squares = total, total_squares
            histogram.bucket_limit.extend(limits[1:])
            histogram.bucket.extend(counts.astype(float).tolist())
    return _record(event.SerializeToString(), step=step)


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


def _record(more: bytes = b"", **fields: Any) -> bytes:
    """`more` is further fields, already encoded: protobuf merges messages that are joined."""
    data = Event(wall_time=time.time(), **fields).SerializeToString() + more
    parts = struct.pack("<Q", len(data)), data
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
