"""Reads a run folder, finished or in progress. Tables need neither torch nor OpenNMT."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ..errors import UsageError
from ..util.messages import listed
from ..records.rows import KINDS, LEVELS, STATE_KINDS, Finding, Sentence
from . import findings
from . import folder
from . import lazy
from . import tables
from . import tensor_files

if TYPE_CHECKING:
    from torch import Tensor

_FILE = re.compile(r"(\d+)\.(.+)\.safetensors")


def open_run(path: str | os.PathLike[str]) -> Run:
    """Open the folder that training, `watch` or `onmt-gradlog trace` wrote."""
    return Run(Path(path).expanduser())


class Run:
    """Each call reads the folder anew, so one `Run` can follow a run in progress."""

    def __init__(self, path: Path) -> None:
        folder.check_readable(path)
        self.path = path

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def steps(self) -> pd.DataFrame:
        """A row for every optimizer step."""
        return self._table("steps", tables.STEPS).astype({"skipped": bool})

    def scalars(
        self,
        kind: str | None = None,
        name: str | None = None,
        stat: str | None = None,
        level: str | None = None,
    ) -> pd.DataFrame:
        """Columns step, kind, level, name, stat and value. `name` may be a glob."""
        _check_choice("kind", kind, KINDS)
        _check_choice("level", level, LEVELS)
        _check_choice("stat", stat, dict.fromkeys(s for own in tables.STATS.values() for s in own))
        frames = []
        for each in KINDS if kind is None else [kind]:
            stats = [own for own in tables.STATS[each] if stat in (None, own)]
            columns, wanted = tables.scalar_columns(each), ["step", "level", "name", *stats]
            wide = self._table(each, columns, wanted) if stats else tables.empty(columns)
            if level is not None:
                wide = wide[wide["level"] == level]
            if name is not None:
                matching = [n for n in wide["name"].unique() if n == name or fnmatchcase(n, name)]
                wide = wide[wide["name"].isin(matching)]
            frames.append(_long(wide, each, stats))
        filled = [frame for frame in frames if len(frame)] or frames[:1]
        return pd.concat(filled).sort_values("step", kind="stable", ignore_index=True)

    def histogram(self, step: int, kind: str, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Edges and counts of the finite values, as `numpy.histogram` defines them."""
        files = self._files("histograms")
        if kind not in files.get(step, {}):
            having = [str(other) for other in files if kind in files[other]]
            raise KeyError(f"no {kind} histograms at step {step}; see steps {listed(having)}")
        with tensor_files.opened(files[step][kind], "np") as (file, _):
            if f"{name}/edges" not in list(file.keys()):
                raise KeyError(f"no {kind} histogram of {name} at step {step}")
            return file.get_tensor(f"{name}/edges"), file.get_tensor(f"{name}/counts")

    @property
    def tensor_steps(self) -> list[int]:
        return list(self._files("tensors"))

    def tensors(self, step: int) -> Mapping[str, Tensor]:
        """A lazy mapping from "<kind>/<parameter>" to the whole tensor."""
        return lazy.Tensors(self._files_at("tensors", step))

    @property
    def state_steps(self) -> list[int]:
        return list(self._files("sentences"))

    def sentences(self, step: int, source: str = "batch") -> Sequence[Sentence]:
        """A lazy sequence: the sampled or traced sentences, or with "probe" the probes."""
        _check_choice("source", source, STATE_KINDS)
        parts = [
            lazy.Part(int(match[1]), int(match[2]), path)
            for label, path in self._files_at("sentences", step).items()
            if (match := re.fullmatch(rf"{source}\.(\d+)-(\d+)", label))
        ]
        return lazy.Sentences(parts)

    def flow(self, step: int) -> pd.DataFrame:
        """Columns layer, signal, lag, norm and sentences; empty if the step has no flow."""
        table = flow_table(self)
        return table[table["step"] == step].drop(columns="step").reset_index(drop=True)

    def findings(self) -> list[Finding]:
        return findings.read(self.path)

    def _table(
        self, name: str, columns: tables.Columns, wanted: Sequence[str] | None = None
    ) -> pd.DataFrame:
        frames = []
        for launch in folder.list_launches(self.path):
            rows = tables.read(launch.path / f"{name}.tsv", columns, wanted)
            # Asked after the rows were read, when training can only have moved on.
            unfinished = _unfinished_step(launch)
            rows = rows[(rows["step"] < launch.hidden_from) & (rows["step"] != unfinished)]
            if len(rows):
                frames.append(rows)
        return pd.concat(frames or [tables.empty(columns, wanted)], ignore_index=True)

    def _files(self, subfolder: str) -> dict[int, dict[str, Path]]:
        """For each step in order, its files by the part of their name after the step."""
        found: dict[int, dict[str, Path]] = {}
        for launch in folder.list_launches(self.path):
            paths = sorted((launch.path / subfolder).glob("*.safetensors"))
            unfinished = _unfinished_step(launch)
            for path in paths:
                match = _FILE.fullmatch(path.name)
                if match and unfinished != int(match[1]) < launch.hidden_from:
                    found.setdefault(int(match[1]), {})[match[2]] = path
        return dict(sorted(found.items()))

    def _files_at(self, subfolder: str, step: int) -> dict[str, Path]:
        files = self._files(subfolder)
        if step not in files:
            having = f"see steps {listed(map(str, files))}" if files else "this run has none"
            raise KeyError(f"no {subfolder} at step {step}; {having}")
        return files[step]


def flow_table(run: Run) -> pd.DataFrame:
    """The gradient flow of every step."""
    return run._table("flow", tables.FLOW)


def describe(run: Run) -> dict[str, Any]:
    """What the latest launch said of itself: its command, options and parameters."""
    for launch in reversed(folder.list_launches(run.path)):
        path = launch.path / "launch.json"
        try:
            return dict(json.loads(path.read_bytes()))
        except FileNotFoundError:
            continue
        except (OSError, ValueError, TypeError):
            folder.warn_damaged(f"{path} is damaged")
    return {}


def _unfinished_step(launch: folder.Launch) -> int:
    """The step after the last row: it is being written, or the launch died in it."""
    last = tables.last_step(launch.path / "steps.tsv")
    return launch.first_step if last is None else last + 1


def _long(wide: pd.DataFrame, kind: str, stats: list[str]) -> pd.DataFrame:
    values = wide[stats].to_numpy(dtype=float)
    rows, columns = np.nonzero(~np.isnan(values))
    long = wide[["step", "level", "name"]].iloc[rows].reset_index(drop=True)
    long.insert(1, "kind", kind)
    long["stat"] = pd.Series(stats, dtype=str).array.take(columns)
    long["value"] = values[rows, columns]
    return long


def _check_choice(what: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise UsageError(f"{what} must be one of {', '.join(choices)}, not {value!r}")
