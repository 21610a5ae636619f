"""The callback for Hugging Face's `Trainer`."""

from .trainer_callback import GradlogCallback

__all__ = ["GradlogCallback"]
