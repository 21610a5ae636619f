"""Lightning comes under two names, with separate classes. A program may use either."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ..errors import MissingFramework

_NAMES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_PACKAGES = [import_module(module) for package, module in _NAMES.items() if find_spec(package)]
if not _PACKAGES:
    raise MissingFramework("this needs Lightning: pip install lightning")

VERSION = str(_PACKAGES[0].__version__)
# Each package's trainer accepts only a subclass of its own `Callback`.
Callback: Any = type("Callback", tuple(package.Callback for package in _PACKAGES), {})
