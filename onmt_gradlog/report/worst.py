"""The steps and the lines that stand out most, whether or not a rule has fired."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from ..datatypes.trainers import corpus_files
from ..util.messages import printable
from .comparison import Member
from .wording import fitted, number

_STEPS_BY_LOSS, _STEPS_BY_NORM, _LINES = 4, 2, 6
_RECENT = 20  # A step is compared with the median of this many before it.


def steps(member: Member) -> pd.DataFrame:
    """Those whose loss or gradient norm rose most over the steps before. The index is the step."""
    chosen: list[int] = []
    columns: dict[str, pd.Series] = {}
    for label, column, count in (
        ("loss", "loss", _STEPS_BY_LOSS),
        ("norm", "grad_norm", _STEPS_BY_NORM),
    ):
        values = member.step_values(column).fillna(np.inf)
        if len(values):
            finite = values.where(np.isfinite(values))
            usual = finite.rolling(_RECENT, min_periods=1).median().shift().fillna(finite)
            rise = (values - usual).fillna(np.inf).drop(chosen, errors="ignore")
            chosen += rise.sort_values(ascending=False, kind="stable").index[:count].tolist()
            columns |= {label: values, f"recent {label}": usual}
    table = pd.DataFrame(columns).reindex(chosen)
    return table.apply(lambda column: column.map(number)).rename_axis("step")


def lines(member: Member) -> pd.DataFrame:
    """Each line comes once, with the step at which it was worst."""
    worst = member.lines.worst
    ranked = (
        worst[worst["stands_out"]].sort_values("excess", ascending=False, kind="stable").head(1000)
    )
    is_repeat = ranked.duplicated(["corpus", "line"]) & ranked["line"].notna()
    shown = ranked[~is_repeat].head(_LINES)
    table = pd.DataFrame(_cells(member, shown), shown["step"], _header(member))
    if _has_corpora(member):
        table["corpus and files"] = table["corpus and files"].map(_places(member))
    return table


def lines_of_steps(member: Member, wanted: Iterable[int]) -> dict[str, object] | None:
    """For the page's script. A row names its corpus, and `places` gives that corpus's files."""
    worst = member.lines.worst
    if worst.empty:
        return None
    shown = worst[worst["step"].isin(set(wanted))]
    rows: dict[int, list[list[str]]] = {}
    for step, cells in zip(shown["step"].tolist(), _cells(member, shown), strict=True):
        rows.setdefault(step, []).append(cells)
    return {
        "header": _header(member),
        "rows": rows,
        "places": _places(member) if _has_corpora(member) else None,
    }


def noun(member: Member) -> str:
    return str(member.info.get("terms", {}).get("row", "line"))


def why_no_lines(member: Member) -> str:
    if len(member.lines.corpus_losses):
        return f"No {noun(member)} stands out from its batch."
    if "terms" not in member.info:
        return "An older release recorded this run, and it did not keep the loss of each line."
    if member.info["command"] == "watch":
        return (
            "This run did not record the loss of each sample. That needs a cross-entropy loss, "
            "and a call of log_batch(ids=...) before each forward pass."
        )
    return "This run did not record the loss of each line."


def _has_corpora(member: Member) -> bool:
    return noun(member) == "line"


def _header(member: Member) -> list[str]:
    losses = ["loss"] if member.is_classifier else ["tokens", "loss per token"]
    return [noun(member), *losses, *(["corpus and files"] if _has_corpora(member) else [])]


def _cells(member: Member, lines: pd.DataFrame) -> list[list[str]]:
    columns = [["unknown" if np.isnan(line) else f"{line:.0f}" for line in lines["line"].tolist()]]
    if not member.is_classifier:
        columns.append([f"{tokens:,}" for tokens in lines["tokens"].tolist()])
    columns.append(list(map(number, lines["loss"].tolist())))
    if _has_corpora(member):
        columns.append(lines["corpus"].tolist())
    return list(map(list, zip(*columns, strict=True)))


def _places(member: Member) -> dict[str, str]:
    """Each corpus with its files, where those are known."""
    places = {name: name or "unknown" for name in member.lines.corpus_losses}
    for name, files in corpus_files(member.info["config"]).items():
        places[name] = f"{name}: {' and '.join(fitted(path, 45) for path in files if path)}"
    return {name: printable(place) for name, place in places.items()}
