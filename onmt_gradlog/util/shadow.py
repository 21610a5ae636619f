"""Temporary attributes: how we step into someone else's object and leave no trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def shadow(target: object, **attributes: Any) -> Iterator[None]:
    """Set attributes on one instance or module for the length of the block.

    This writes to `__dict__` directly, so `nn.Module` registers nothing.
    """
    own = vars(target)
    previous = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(previous)
