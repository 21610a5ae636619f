"""The commands. Each imports torch and a framework only where it needs them."""

import warnings


def hide_opennmt_deprecations() -> None:
    """On current torch, importing OpenNMT prints a screen of these, above any message of ours."""
    warnings.filterwarnings("ignore", r"`torch\.cuda\.amp\.", FutureWarning, r"onmt\.")
