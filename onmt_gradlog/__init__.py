"""Record and edit the gradients, updates and hidden states of OpenNMT-py runs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import GradlogError, NonFiniteGradient

if TYPE_CHECKING:
    from .pytorch.watcher import watch
    from .analysis.tracing import trace
    from .store.reader import open_run

__version__ = "0.1.0"
__all__ = ["GradlogError", "NonFiniteGradient", "open_run", "trace", "watch"]

# Imported on first use: reading a run needs no torch, and `watch` needs no OpenNMT.
_HOMES = {"open_run": ".store.reader", "trace": ".analysis.tracing", "watch": ".pytorch.watcher"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
