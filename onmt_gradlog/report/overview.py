"""The few facts that head both the terminal summary and the page."""

import math

import pandas as pd

from ..store.reader import Run, describe


def overview(run: Run, steps: pd.DataFrame) -> dict[str, str]:
    about = describe(run)
    facts = {"Steps": "none finished yet"}
    if len(steps) and about.get("command") == "trace":
        row = steps.iloc[0]
        facts = {"Checkpoint": f"{about.get('checkpoint')}, step {row['step']:,}"}
        if row["tokens"]:
            facts["Loss"] = f"{row['loss']:.4g} per token, over {row['tokens']:,} tokens"
            facts["Gradient norm"] = f"{row['grad_norm']:.4g}"
    elif len(steps):
        facts["Steps"] = (
            f"{steps['step'].iloc[0]:,} to {steps['step'].iloc[-1]:,}; "
            f"{(steps['clip_factor'] < 1).sum():,} clipped, {steps['skipped'].sum():,} skipped"
        )
        for label, column in (("Loss", "loss"), ("Gradient norm", "grad_norm")):
            values = steps[column]
            if values.notna().any():
                facts[label] = (
                    f"{values.iloc[0]:.4g} at first, {values.iloc[-1]:.4g} at last, "
                    f"{values.max():.4g} at most (step {steps['step'][values.idxmax()]:,})"
                )
    if parameters := about.get("parameters"):
        sizes = {
            state: [math.prod(p["shape"]) for p in parameters if p["trainable"] == trainable]
            for state, trainable in (("trainable", True), ("frozen", False))
        }
        facts["Parameters"] = ", ".join(
            f"{sum(own):,} {state} in {len(own)} tensors" for state, own in sizes.items()
        )
    return facts
