"""Lightning comes under two names, with separate classes. A program may use either."""

from importlib.util import find_spec
from typing import Any

from ..errors import MissingFramework

_PACKAGES: list[Any] = []
if find_spec("lightning"):
    import lightning.pytorch

    _PACKAGES.append(lightning.pytorch)
if find_spec("pytorch_lightning"):
    import pytorch_lightning

    _PACKAGES.append(pytorch_lightning)
if not _PACKAGES:
    raise MissingFramework("this needs Lightning: pip install lightning")

VERSION = str(_PACKAGES[0].__version__)
# Each package's trainer accepts only a subclass of its own `Callback`.
Callback: Any = type("Callback", tuple(package.Callback for package in _PACKAGES), {})
