"""Puts the data, plotly and our script into one file that needs no network."""

import html
import json
from dataclasses import asdict
from importlib.resources import files
from string import Template

from plotly.offline import get_plotlyjs

from ..store.reader import Run
from .curves import flow_curves, heat_map, step_curves
from .overview import overview
from .viewer import state_views

MAX_FINDINGS = 200


def render(run: Run) -> str:
    steps, findings = run.steps(), run.findings()
    data = {
        "overview": overview(run, steps),
        "findings": [asdict(finding) for finding in findings[:MAX_FINDINGS]],
        "findingCount": len(findings),
        "curves": step_curves(steps) if len(steps) > 1 else {},
        "gradNorms": heat_map(run, "grad", "norm"),
        "updateRatios": heat_map(run, "update", "ratio"),
        "flow": flow_curves(run),
        **state_views(run),
    }
    return Template(_asset("page.html")).substitute(
        title=html.escape(run.path.resolve().name),
        style=_asset("page.css"),
        # With no "<" left in the data, no token can close its script element.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        plotly=get_plotlyjs(),
        script=_asset("page.js"),
    )


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")
