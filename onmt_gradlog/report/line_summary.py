"""What the report shows of a run's training lines. They are read a part at a time."""

from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..store.line_frames import as_frame
from ..store.reader import Run, lines_by_step

LINES_OF_A_STEP = 5
_STANDS_OUT = 1.5  # Times the median loss of its step.
_STEPS_AT_ONCE = 2000
_CORPUS_POINTS = 200
_SAMPLED_STEPS, _RECENT = 2500, 20


class LineSummary(NamedTuple):
    """The worst lines of every step, and the loss of each corpus."""

    # The columns of `Run.lines`, `excess` and `stands_out`. A step's highest excess comes first.
    worst: pd.DataFrame
    # Steps down, and corpora across. Each value covers the steps since the row above.
    corpus_losses: pd.DataFrame


def summarize_lines(run: Run, losses: pd.Series | None = None) -> LineSummary:
    """With the `losses` of a long run's steps, only some of those are read.

    The corpora's losses are then from randomly chosen steps. The worst lines are also sought at the
    steps whose loss rose most.
    """
    spread = wanted = None
    if losses is not None and len(losses) > 2 * _SAMPLED_STEPS:
        spread = set(np.random.default_rng(0).choice(losses.index, _SAMPLED_STEPS, False).tolist())
        rise = (losses - losses.rolling(_RECENT, min_periods=1).median()).fillna(np.inf)
        wanted = spread | set(rise.nlargest(_SAMPLED_STEPS).index)
    rows = lines_by_step(run, wanted)
    worst, sums = [], []
    while len(lines := as_frame(list(islice(rows, _STEPS_AT_ONCE)))):
        lines = lines[lines["tokens"] > 0].fillna({"corpus": ""})
        worst.append(_worst_of_each_step(lines))
        if spread is not None:
            lines = lines[lines["step"].isin(spread)]
        summed = lines.assign(loss=lines["loss"] * lines["tokens"])
        sums.append(summed.groupby(["step", "corpus"])[["loss", "tokens"]].sum().reset_index())
    if not sum(map(len, worst)):
        return LineSummary(_worst_of_each_step(as_frame([])), pd.DataFrame())
    return LineSummary(pd.concat(worst), _corpus_losses(pd.concat(sums)))


def _worst_of_each_step(lines: pd.DataFrame) -> pd.DataFrame:
    """A line's excess is its summed loss, less what it would be at its step's median loss.

    The loss per token would rank the shortest lines first, and the summed loss the longest.
    """
    usual = lines.groupby("step")["loss"].transform("median")
    excess = (lines["tokens"] * (lines["loss"] - usual)).where(np.isfinite(lines["loss"]), np.inf)
    # Where most lines of a step are NaN, the model is at fault and none of them is.
    is_sound_step = np.isfinite(lines["loss"]).groupby(lines["step"]).transform("mean") >= 0.5
    stands_out = ~(lines["loss"] <= _STANDS_OUT * usual)
    in_order = lines.assign(excess=excess, stands_out=stands_out).iloc[
        np.lexsort((-excess, lines["step"]))
    ]
    return in_order[is_sound_step.reindex(in_order.index)].groupby("step").head(LINES_OF_A_STEP)


def _corpus_losses(sums: pd.DataFrame) -> pd.DataFrame:
    """One step has few lines of each corpus, so several steps are taken together."""
    last = sums["step"].max()
    length = max(5, (last - sums["step"].min() + 1) // _CORPUS_POINTS)
    ends = np.minimum((sums["step"] + length - 1) // length * length, last)
    totals = sums.assign(step=ends).groupby(["step", "corpus"]).sum()
    return (totals["loss"] / totals["tokens"]).unstack()
