"""Keeps our own passes out of autocast's cache."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def without_autocast_cache() -> Iterator[None]:
    """Use this around any pass of ours that may run inside the trainer's autocast block.

    Autocast casts each weight once per block, and reuses the result. Older torch, such as 2.3,
    also reuses a cast that was made under `no_grad`. The trainer's own use of that weight would
    then give it no gradient.
    """
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
