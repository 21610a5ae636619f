"""A run's tables as CSV files. The long table of statistics is written a part at a time."""

import heapq
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path

import pandas as pd

from ..util.messages import logger
from ..util.text import spreadsheet_safe
from .folder import whole_or_absent
from .reader import Run, Snapshot, flow_table, kinds_of, scalars_in_parts

SPREADSHEET_ROWS = 1_048_576  # The limit of Excel and of LibreOffice Calc.


def write_csv(run: Run, folder: Path) -> None:
    run = Snapshot(run)
    findings = [(f.rule, f.step, f.name, f.message, f.severity) for f in run.findings()]
    flows = [flow_table(run, side).assign(side=side) for side in ("encoder", "decoder")]
    tables = {
        "steps": run.steps(),
        "validation": run.validation(),
        "flow": pd.concat(flows).fillna({"direction": "forward"}),
        "findings": pd.DataFrame(findings, columns=["rule", "step", "name", "message", "severity"]),
    }
    for name, table in tables.items():
        with whole_or_absent(folder / f"{name}.csv") as file:
            # Without the mark, Excel misreads UTF-8. Only findings hold words of a corpus.
            encoding = "utf-8-sig" if name == "findings" else "utf-8"
            _without_formulas(table).to_csv(file, index=False, encoding=encoding)
        _check_length(f"{name}.csv", len(table))

    rows = 0
    with whole_or_absent(folder / "scalars.csv") as file:
        file.write(b"step,kind,level,name,stat,value\n")
        for of_layers in (False, True):
            by_kind = [_lines(run, kind, of_layers) for kind in kinds_of(run)]
            for _, line in heapq.merge(*by_kind, key=itemgetter(0)):
                file.write(line)
                rows += 1
    _check_length("scalars.csv", rows)


def _lines(run: Run, kind: str, of_layers: bool) -> Iterator[tuple[int, bytes]]:
    """Each line of the file, with its step."""
    for part in scalars_in_parts(run, kind, of_layers):
        text = _without_formulas(part).to_csv(
            index=False, header=False, lineterminator="\n", float_format="%.9g"
        )
        yield from zip(part["step"].tolist(), text.encode().splitlines(True), strict=True)


def _without_formulas(table: pd.DataFrame) -> pd.DataFrame:
    for column in table.select_dtypes(exclude=["number", "bool"]):
        safe = {text: spreadsheet_safe(str(text)) for text in table[column].dropna().unique()}
        table[column] = table[column].map(safe)
    return table


def _check_length(name: str, rows: int) -> None:
    if rows >= SPREADSHEET_ROWS:  # The header takes a row too.
        logger.warning(
            "warning: %s has %s rows, but a spreadsheet shows only the first %s. Read it with "
            "pandas or R, or select rows with open_run(...).scalars(...)",
            name,
            f"{rows:,}",
            f"{SPREADSHEET_ROWS:,}",
        )
