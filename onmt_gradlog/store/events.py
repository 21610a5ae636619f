"""TensorBoard events, built with tensorboardX's classes and returned as bytes to append.

tensorboardX's own writer is not used: after a write error its thread dies, and every later
call blocks for ever.
"""

import functools
import html
import math
import socket
import struct
import time
from collections.abc import Mapping
from typing import get_type_hints

import numpy as np
from tensorboardX import summary as summaries
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c

from ..datatypes.findings import Finding
from ..datatypes.histograms import BINS, Histograms
from ..datatypes.measurements import PARAMETER_KINDS, Measurement
from ..datatypes.rows import StepRow

_OVERVIEW = "0_overview"  # TensorBoard sorts its sections by name.

# TensorBoard draws about 30 buckets on a linear axis, so only the large magnitudes need narrow
# ones. These are the widths of its buckets, in our bins, from the largest magnitude toward zero.
_WIDTHS = np.array([2, 2, 2, 2, 4, 4, 8, 8, 8, 16])
_BUCKET_STARTS = np.concatenate([[0], _WIDTHS.cumsum(), BINS - _WIDTHS.cumsum()[::-1]])
_BUCKET_ENDS = np.append(_BUCKET_STARTS[1:], BINS)


def file_name(launch_number: int) -> str:
    """TensorBoard reads files in the order of their names, even if opened in one second."""
    return f"events.out.tfevents.{int(time.time())}.{launch_number:04d}.{socket.gethostname()}"


def opening(first_step: int) -> bytes:
    """Tells TensorBoard to drop what earlier launches wrote from `first_step` on."""
    start = Event(step=first_step, session_log=SessionLog(status=SessionLog.START))
    return _record(Event(file_version="brain.Event:2")) + _record(start)


class StepEvent:
    """Gathers all that TensorBoard shows of one step."""

    def __init__(self) -> None:
        self._event = Event()

    def encode(self, step: int) -> bytes:
        self._event.step = step
        return _record(self._event)

    def add_overview(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            if not math.isnan(value):
                self._event.summary.value.add(tag=f"{_OVERVIEW}/{name}", simple_value=value)

    def add_validation(self, metrics: Mapping[str, float]) -> None:
        """A metric that is named like a curve of training, such as `loss`, gets its own tag."""
        taken = {*get_type_hints(StepRow), "update_ratio", "probe_loss"}
        for name, value in metrics.items():
            self.add_overview({f"validation/{name}" if name in taken else name: value})

    def add_curves(self, measurement: Measurement) -> None:
        kind, add = measurement.kind, self._event.summary.value.add
        for stat in kind.curves:
            if stat in measurement.stats:
                tags = _curve_tags(kind.name, stat, measurement.rows)
                for tag, value in zip(tags, measurement.stats[stat].tolist(), strict=True):
                    if tag and not math.isnan(value):
                        add(tag=tag, simple_value=value)

    def add_histograms(self, kind: str, found: Histograms) -> None:
        all_counts = np.add.reduceat(found.counts, _BUCKET_STARTS, axis=1)
        all_limits = found.left_edges(_BUCKET_ENDS).tolist()
        is_filled = all_counts > 0
        # The empty buckets at both ends are left out.
        firsts = is_filled.argmax(axis=1).tolist()
        stops = (len(_BUCKET_STARTS) - is_filled[:, ::-1].argmax(axis=1)).tolist()
        facts = np.hstack([found.ranges, found.sums]).tolist()
        for row, counts in enumerate(all_counts.tolist()):
            if size := sum(counts):
                shown = self._event.summary.value.add(tag=f"{kind}/{found.names[row]}").histo
                shown.num = size
                shown.min, shown.max, shown.sum, shown.sum_squares = facts[row]
                shown.bucket.extend(counts[firsts[row] : stops[row]])
                shown.bucket_limit.extend(all_limits[row][firsts[row] : stops[row] - 1])
                shown.bucket_limit.append(shown.max)

    def add_finding(self, found: Finding) -> None:
        # The text tab renders Markdown and drops tags, so tokens such as <unk> go in escaped.
        head, _, rest = html.escape(found.printable(), quote=False).partition("\n")
        text = f"<p>{head}</p>" + (f"<pre>{rest}</pre>" if rest else "")
        self._event.summary.MergeFrom(summaries.text(f"findings/{found.rule}", text))


@functools.lru_cache(maxsize=32)
def _curve_tags(kind: str, stat: str, rows: tuple[tuple[str, str], ...]) -> list[str]:
    """A layer of parameters has an empty tag and so no curve, since a group may have its name."""
    return [
        "" if level == "layer" and kind in PARAMETER_KINDS else f"{kind}_{stat}/{name}"
        for level, name in rows
    ]


def _record(event: Event) -> bytes:
    event.wall_time = time.time()
    data = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return b"".join((length, _checksum(length), data, _checksum(data)))


def _checksum(data: bytes) -> bytes:
    return struct.pack("<I", masked_crc32c(data))
