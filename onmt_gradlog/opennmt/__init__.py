"""The first seam, and the only code that imports OpenNMT-py."""

from . import release

release.require_seam()  # Before the imports that need it.

from .launch import run_training  # noqa: E402
from .trainer import GradlogTrainer  # noqa: E402

__all__ = ["GradlogTrainer", "run_training"]
