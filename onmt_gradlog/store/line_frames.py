"""The training lines of some steps, as a DataFrame."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from .line_tables import NO_LINE, StepLines


def as_frame(rows: Sequence[StepLines]) -> pd.DataFrame:
    """The table of `Run.lines`."""
    corpora = (np.array(row.corpora, object)[row.corpus_numbers] for row in rows)
    lines = pd.Series(_column((row.lines for row in rows), int))
    return pd.DataFrame(
        {
            "step": _column((np.full(len(row.lines), row.step) for row in rows), int),
            "corpus": _column(corpora, object),
            "line": lines.where(lines != NO_LINE),
            "tokens": _column((row.tokens for row in rows), int),
            "loss": _column((row.losses for row in rows), float),
        }
    )


def _column(parts: Iterable[np.ndarray], dtype: type) -> np.ndarray:
    return np.concatenate([np.zeros(0, dtype), *parts]).astype(dtype)
