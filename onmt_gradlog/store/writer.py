"""Writes one launch of a run.

Every write is made at once, by the calling thread. So a killed process loses no finished
step, a failure is an ordinary exception, and a slow disk has no queue to grow. A step's row
is written last, and marks its other records as complete.
"""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple
from io import FileIO
from pathlib import Path
from typing import Any

from numpy import ndarray
from torch import Tensor

from ..errors import UsageError
from ..util.messages import format_bytes, logger
from ..records.rows import Finding, FlowRow, Measurement, Sentence, StepRow
from . import events
from . import findings
from . import folder
from . import tables
from . import tensor_files
from .claim import Claim

SENTENCES_PER_FILE = 64


class RunWriter:
    def __init__(
        self,
        path: str,
        first_step: int,
        about: Mapping[str, Any],
        *,
        key: str = "gradlog_dir",
        new_run: bool,
        max_bytes: float = math.inf,
        tensorboard_dir: str | None = None,
    ) -> None:
        self._claim = Claim(path, key, new_run)
        self.root = self._claim.root
        self.tensorboard_dir = Path(tensorboard_dir or self.root / "tensorboard")
        self._max_bytes = max_bytes
        self._full = False
        self._files: dict[Path, FileIO] = {}
        self._unsynced: list[Path] = []
        try:
            number = max((old.number for old in folder.list_launches(self.root)), default=0) + 1
            self._size = sum(f.stat().st_size for f in self.root.rglob("*") if f.is_file())
            self.tensorboard_dir.mkdir(parents=True, exist_ok=True)
            self._launch = self.root / folder.launch_name(number, first_step)
            self._launch.mkdir()
            folder.write_json(self._launch / "launch.json", about)
            self._size += (self._launch / "launch.json").stat().st_size
            self._append_rows("steps", tables.STEPS, [])
            self._events = self.tensorboard_dir / events.file_name(number)
            self._append(self._events, events.opening(first_step))
            self.earlier_findings = findings.read(self.root)
        except OSError as error:
            self.close()
            raise UsageError(f"{key}: {path} cannot be used: {error}") from error

    def has_room(self, size: int) -> bool:
        """Whether `size` more bytes of bulk data fit. After one no, the answer stays no."""
        if not self._full and self._size + size > self._max_bytes:
            self._full = True
            logger.warning(
                "%s would pass gradlog_max_gb (%s): tensors, histograms and sentences stop here, "
                "and scalars go on",
                self.root,
                format_bytes(self._max_bytes),
            )
        return not self._full

    def write_step(self, row: StepRow) -> None:
        self._append_rows("steps", tables.STEPS, [astuple(row)])

    def write_measurement(self, step: int, kind: str, measurement: Measurement) -> None:
        arrays = {}
        for name, histogram in measurement.histograms.items():
            arrays[f"{name}/edges"] = histogram.edges
            arrays[f"{name}/counts"] = histogram.counts
        if arrays and not self._save(f"histograms/{step}.{kind}", arrays, copies=2):
            measurement = Measurement(measurement.scalars)
        if measurement.scalars:
            rows = (
                (step, level, name, *map(stats.get, tables.STATS[kind]))
                for level, name, stats in measurement.scalars
            )
            self._append_rows(kind, tables.scalar_columns(kind), rows)
        self._append(self._events, events.of_measurement(step, kind, measurement))

    def write_tensors(self, step: int, kind: str, tensors: Mapping[str, Tensor]) -> None:
        self._save(f"tensors/{step}.{kind}", tensors)

    def write_sentences(
        self, step: int, source: str, sentences: Sequence[Sentence], start: int = 0
    ) -> None:
        """`start` is the number of sentences that this step and source already have."""
        if not self.has_room(sum(tensor_files.dense_size(one.states) for one in sentences)):
            return
        for offset in range(0, len(sentences), SENTENCES_PER_FILE):
            part, first = sentences[offset : offset + SENTENCES_PER_FILE], start + offset
            states = {
                f"{index}/{name}": state
                for index, sentence in enumerate(part, first)
                for name, state in sentence.states.items()
            }
            about = [
                {"src": s.src, "tgt": s.tgt, "line": s.line, "states": [*s.states]} for s in part
            ]
            self._save(f"sentences/{step}.{source}.{first}-{first + len(part)}", states, about)

    def write_flow(self, step: int, rows: Sequence[FlowRow]) -> None:
        self._append_rows("flow", tables.FLOW, [(step, *row) for row in rows])

    def write_finding(self, finding: Finding) -> None:
        self._append(self._launch / findings.FILE, findings.encode(finding))
        self._append(self._events, events.of_finding(finding))

    def sync(self) -> None:
        """Make what is written survive the machine, not just the process."""
        for file in self._files.values():
            os.fsync(file.fileno())
        while self._unsynced:
            with suppress(FileNotFoundError), open(self._unsynced.pop(), "rb") as saved:
                os.fsync(saved.fileno())

    def close(self) -> None:
        while self._files:
            with suppress(OSError):  # Nothing is buffered, so nothing is left to lose.
                self._files.popitem()[1].close()
        self._claim.release()

    def _append_rows(self, table: str, columns: tables.Columns, rows: Iterable[Any]) -> None:
        path = self._launch / f"{table}.tsv"
        header = b"" if path in self._files else tables.encode([columns])
        self._append(path, header + tables.encode(rows))

    def _append(self, path: Path, data: bytes) -> None:
        if path not in self._files:
            self._files[path] = FileIO(path, "a")
        rest = memoryview(data)
        while rest:
            rest = rest[self._files[path].write(rest) :]
        self._size += len(data)

    def _save(
        self, name: str, tensors: Mapping[str, Tensor | ndarray], about: Any = None, copies: int = 1
    ) -> bool:
        """`copies` is 2 for what TensorBoard will hold too."""
        header = sum(len(key) + 100 for key in tensors) + 2 * len(ascii(about))
        if not self.has_room(copies * (tensor_files.dense_size(tensors) + header)):
            return False
        path = self._launch / f"{name}.safetensors"
        path.parent.mkdir(exist_ok=True)
        tensor_files.save(path, tensors, about)
        self._size += path.stat().st_size
        self._unsynced.append(path)
        if len(self._unsynced) >= 1000:  # A run without checkpoints never asks for a sync.
            self.sync()
        return True
