"""Temporary attributes: how we step into someone else's object and leave no trace."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def shadow(target: object, **attributes: object) -> Iterator[None]:
    """Set attributes on one instance or module for the length of the block.

    This writes to `__dict__` directly, so `nn.Module` registers nothing.
    """
    current = vars(target)
    previous = {name: current[name] for name in attributes if name in current}
    current.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            current.pop(name, None)
        current.update(previous)
