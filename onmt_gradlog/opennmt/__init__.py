"""The adapter for OpenNMT-py, and the only code that imports it."""

from .installed import require_usable_release

require_usable_release()  # Before the imports that need it.

from ..util.safe_loading import allow_classes  # noqa: E402
from .launch import run_training  # noqa: E402
from .trainer import GradlogTrainer  # noqa: E402

__all__ = ["GradlogTrainer", "allow_classes", "run_training"]
