"""The findings of a run: one JSON object per line."""

import io
import json
from dataclasses import asdict
from pathlib import Path

from ..records.rows import Finding
from .folder import list_launches, warn_damaged

FILE = "findings.jsonl"


def encode(finding: Finding) -> bytes:
    return json.dumps(asdict(finding)).encode() + b"\n"


def read(root: Path) -> list[Finding]:
    """Those that no later launch hides, in the order of their steps."""
    found = []
    for launch in list_launches(root):
        path = launch.path / FILE
        for number, line in enumerate(io.BytesIO(path.read_bytes() if path.exists() else b""), 1):
            try:
                finding = Finding(**json.loads(line))
                if finding.step < launch.hidden_from:
                    found.append(finding)
            except (ValueError, TypeError):
                if line.endswith(b"\n"):
                    warn_damaged(f"{path} is damaged at line {number}: passing over that line")
    return sorted(found, key=lambda finding: finding.step)
