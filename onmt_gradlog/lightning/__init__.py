"""The callback for Lightning's `Trainer`."""

from .fit_callback import GradlogCallback

__all__ = ["GradlogCallback"]
