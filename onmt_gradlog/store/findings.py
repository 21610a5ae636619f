"""The findings of a run: one JSON object per line."""

import io
import json
import math
from collections.abc import Iterable
from dataclasses import asdict
from typing import TypedDict

from ..datatypes.rows import Finding, Share
from .folder import content_of, warn_damaged
from .launches import Launch

FILE = "findings.jsonl"


class _Entry(TypedDict, total=False):
    """One line of the file. An older format may lack the last two keys."""

    rule: str
    step: int
    name: str
    message: str
    lines: list[tuple[str | None, int | None, float | None]]  # Corpus, line and share.
    summary: str


def encode(finding: Finding) -> bytes:
    lines = [[*origin, None if math.isnan(share) else share] for *origin, share in finding.lines]
    return json.dumps(asdict(finding) | {"lines": lines}).encode() + b"\n"


def read(launches: Iterable[Launch]) -> list[Finding]:
    """In the order of their steps."""
    found = []
    for launch in launches:
        path = launch.path / FILE
        for number, line in enumerate(io.BytesIO(content_of(path)), 1):
            try:
                finding = _decode(json.loads(line))
                if launch.last_step is None or finding.step <= launch.last_step:
                    found.append(finding)
            except (ValueError, LookupError, TypeError, OverflowError):
                if line.endswith(b"\n"):
                    warn_damaged(f"{path} is damaged at line {number}: passing over that line")
    return sorted(found, key=lambda finding: finding.step)


def _decode(entry: _Entry) -> Finding:
    rule, name, message = (str(entry[key]) for key in ("rule", "name", "message"))
    lines = [Share(c, n, math.nan if s is None else float(s)) for c, n, s in entry.get("lines", ())]
    return Finding(rule, int(entry["step"]), name, message, lines, str(entry.get("summary", "")))
