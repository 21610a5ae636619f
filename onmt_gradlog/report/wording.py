"""Numbers and paths as the report and `show` write them."""

import math

import numpy as np

from ..util.messages import shortened

# The same format as `number`, in the words of plotly's axes and tooltips.
PLOTLY_NUMBER = ".4~g"


def number(value: float) -> str:
    """Four significant digits, such as 0.00001234, 12.5 or 1.235e+7."""
    if not math.isfinite(value):
        return "not finite"
    text = f"{value:.4g}"
    digits, _, exponent = text.partition("e")
    if not exponent:
        return text
    if -7 < int(exponent) < 0:
        return np.format_float_positional(float(text))
    return f"{digits}e{int(exponent):+d}"


def fitted(text: str, limit: int) -> str:
    """A long path loses its start, since its end names the file. Other text loses its end."""
    if "/" in text and len(text) > limit:
        return "..." + text[3 - limit :]
    return shortened(text, limit)
