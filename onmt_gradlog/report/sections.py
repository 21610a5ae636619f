"""What the page holds: its sections in order, each with its charts and how to read them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

import pandas as pd

from ..errors import RunError
from ..store.folder import warn_damaged
from ..store.reader import flow_table
from . import charts, curves, flow, heat_maps, overview, style
from .comparison import Comparison, Member
from .style import Figure

FLOW_STEPS = 12
SATURATION_STEPS = 6
_SPECIAL = "Zero is light blue, a value that is not finite is red, and grey was not recorded."


@dataclass
class Chart:
    """A figure for each setting of its menus. The first value of each menu is its default."""

    id: str
    menus: dict[str, list[str]]
    figures: dict[str, Figure]


@dataclass
class Section:
    """One part of the page: its heading, how to read it, and its charts and tables."""

    id: str
    title: str
    reading: str
    charts: list[Chart] = field(default_factory=list)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)  # By caption. The first is open.
    # How to get it, in training and in a trace. None where that cannot have it.
    needs: tuple[str | None, str | None] = (None, None)

    @property
    def is_empty(self) -> bool:
        return not self.charts and not any(map(len, self.tables.values()))


def leading(runs: Comparison) -> list[Section]:
    """What a comparison begins with."""
    reading = "Runs that differ only in seed are drawn below as one mean, with their range shaded."
    tables = {"": runs.differences()}
    if runs.only:
        return []
    return [
        Section("options", "Options that differ", reading, tables=tables),
        Section("results", "Results", "Where each run ended.", tables={"": overview.results(runs)}),
    ]


def main(runs: Comparison, marks: Sequence[int]) -> list[Section]:
    """`marks` are the steps of findings."""
    return [
        _validation(runs),
        _curves(runs, marks),
        _last_step(runs),
        _by_layer(
            runs,
            Section(
                "grad-norms",
                "Gradient norm by layer",
                f"A row far darker than the others gets little gradient. {_SPECIAL}"
                if runs.only
                else "A panel for each layer. A curve far under the others gets less gradient.",
                needs=("set log_gradients", "-tgt or -decode"),
            ),
            charts.layers,
        ),
        _by_layer(
            runs,
            Section(
                "update-ratios",
                "Update ratio by layer",
                "The norm of one update over that of the weights that it moved. Around 0.001 is "
                "common; near 1 erases them. " + _SPECIAL * bool(runs.only),
                needs=("set log_updates", None),
            ),
            charts.update_ratios,
        ),
        _flow(runs),
        _saturation(runs),
    ]


def _chart(name: str, draw: Callable[..., Figure | None], **menus: Sequence[Any]) -> list[Chart]:
    figures = {}
    for values in product(*menus.values()):
        try:
            if figure := draw(**dict(zip(menus, values, strict=True))):
                figures["|".join(map(str, values))] = figure
        except RunError as error:
            warn_damaged(str(error))
    kept = [key.split("|") for key in figures]
    offered = {menu: list({own[i]: None for own in kept}) for i, menu in enumerate(menus)}
    return [Chart(name, offered, figures)] if figures else []


def _validation(runs: Comparison) -> Section:
    metrics = list({metric: None for m in runs.members for metric in m.validation["metric"]})
    return Section(
        "validation",
        "Validation",
        "Scores on held-out text. Higher accuracy is better, and lower perplexity.",
        [
            chart
            for number, metric in enumerate(metrics)
            for chart in _chart(f"metric-{number}", partial(curves.validation_curve, runs, metric))
        ],
        needs=("validate during training", None),
    )


def _curves(runs: Comparison, marks: Sequence[int]) -> Section:
    steps = pd.concat([member.steps for member in runs.members])
    columns = ["loss", "grad_norm"]
    if not all(member.is_trace for member in runs.members):
        columns += ["clip_factor", "learning_rate"] + ["loss_scale"] * bool(
            (steps["loss_scale"] != 1).any()
        )
    elif len(steps) < 2:
        columns = []
    return Section(
        "curves",
        "Loss, gradient norm and clipping",
        "The loss should fall. The norm is taken before edits and clipping, and a clip factor "
        "under 1 means that the step was clipped. A dotted line marks a finding, a red cross a "
        "value that is not finite, and a light blue dot a zero.",
        [own for c in columns for own in _chart(c, partial(curves.step_curve, runs, c, marks))],
        needs=("finish a step", "several checkpoints after -model"),
    )


def _last_step(runs: Comparison) -> Section:
    tables = {}
    for caption, level in (("", "layer"), ("Single parameters", "parameter")):
        if runs.only:
            step, tables[caption] = overview.last_sample(runs.only, level)
        else:
            tables[caption] = overview.side_by_side(runs, level, "grad norm")
    if runs.only:
        return Section(
            "layers", f"Layers at step {step:,}", "The largest gradient comes first.", tables=tables
        )
    return Section(
        "layers", "Layers", "The gradient norm at each run's last sample.", tables=tables
    )


def _by_layer(runs: Comparison, section: Section, draw: Callable[..., Figure | None]) -> Section:
    levels = ["layer", "parameter"] if runs.only else ["layer"]
    section.charts = _chart(f"{section.id}-chart", partial(draw, runs), level=levels)
    return section


def _flow(runs: Comparison) -> Section:
    sides = ["decoder", "encoder"]
    if member := runs.only:
        tables = {side: flow_table(member.run, side) for side in sides}
        steps = style.spread(tables["decoder"]["step"].unique().tolist(), FLOW_STEPS)

        def draw(step: int, side: str) -> Figure | None:
            assert member is not None
            own: Mapping[Member, pd.DataFrame] = {member: tables[side].query(f"step == {step}")}
            return flow.by_lag(runs, own, side)

        drawn = _chart("flow-chart", draw, step=steps[::-1], side=sides)
    else:
        drawn = _chart("flow-chart", partial(charts.gradient_flow, runs), side=sides)
    return Section(
        "flow",
        "Gradient flow by lag",
        "How much of the last word's gradient reaches earlier positions: a steep fall means that "
        "distant words teach little. dh is the gradient at a layer's output h, and dc that at an "
        "LSTM's memory c. The bars count the sentences that reach each lag, and the curves fade "
        "where few do.",
        drawn,
        needs=("set log_hidden_states, gradlog_probe_src and gradlog_probe_tgt", "-flow"),
    )


def _saturation(runs: Comparison) -> Section:
    menus: dict[str, Sequence[Any]] = {"end": heat_maps.SATURATION_ENDS}
    if runs.only:
        menus = {"step": style.spread(runs.only.run.state_steps, SATURATION_STEPS)[::-1]} | menus
    return Section(
        "saturation",
        "Gate saturation",
        "The share of the sampled tokens at which a gate is shut (under 0.1) or open (over 0.9), "
        "where it passes little gradient. An LSTM's gate_i lets input in, gate_f keeps the memory "
        "and gate_o lets it out. A GRU's gate_r admits the old state, and gate_z keeps it.",
        _chart("saturation-chart", partial(charts.saturation, runs), **menus),
        needs=(
            "set log_hidden_states, with an LSTM or a GRU",
            "an LSTM or a GRU, with its gates among -states",
        ),
    )
