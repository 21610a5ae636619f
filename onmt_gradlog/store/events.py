"""TensorBoard events, built with tensorboardX and returned as bytes to append.

tensorboardX's own writer is not used: after a write error its thread dies, and every later
call blocks for ever.
"""

import html
import socket
import struct
import time
from typing import Any

from tensorboardX import summary
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import HistogramProto, Summary
from tensorboardX.record_writer import masked_crc32c

from ..records.rows import Finding, Measurement

# The run folder has every statistic; more than these would bury the dashboard.
_CURVES = {
    "norm",
    "rms",
    "ratio",
    "cosine_prev",
    "cosine_grad",
    "saturated_low",
    "saturated_high",
    "entropy",
}


def file_name(launch_number: int) -> str:
    """TensorBoard reads files in the order of their names, even if opened in one second."""
    return f"events.out.tfevents.{int(time.time())}.{launch_number:04d}.{socket.gethostname()}"


def opening(first_step: int) -> bytes:
    """Tells TensorBoard to drop what earlier launches wrote from `first_step` on."""
    start = SessionLog(status=SessionLog.START)
    return _record(file_version="brain.Event:2") + _record(step=first_step, session_log=start)


def of_measurement(step: int, kind: str, measurement: Measurement) -> bytes:
    content = Summary()
    for _, name, stats in measurement.scalars:
        for stat, value in stats.items():
            if stat in _CURVES:
                content.value.add(tag=f"{kind}_{stat}/{name}", simple_value=value)
    for name, (edges, counts, total, total_squares) in measurement.histograms.items():
        if len(counts):
            histogram = HistogramProto(
                min=edges[0],
                max=edges[-1],
                num=int(counts.sum()),
                sum=total,
                sum_squares=total_squares,
                bucket_limit=edges[1:].tolist(),
                bucket=counts.tolist(),
            )
            content.value.add(tag=f"{kind}/{name}", histo=histogram)
    return _record(step=step, summary=content)


def of_finding(finding: Finding) -> bytes:
    # The text tab renders Markdown and drops tags, so tokens such as <unk> go in escaped.
    head, _, rest = html.escape(str(finding), quote=False).partition("\n")
    text = f"<p>{head}</p>" + (f"<pre>{rest}</pre>" if rest else "")
    return _record(step=finding.step, summary=summary.text(f"findings/{finding.rule}", text))


def _record(**fields: Any) -> bytes:
    data = Event(wall_time=time.time(), **fields).SerializeToString()
    parts = struct.pack("<Q", len(data)), data
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
