"""Batches for a framework's translator, as its own command would make them."""

from collections.abc import Callable, Sequence

from .adapter_protocol import Example
from .examples import windows

# The limit on a translation's length follows the longest line of its batch.
_BATCH_SIZE = 30


def in_default_batches(
    best: Callable[[Sequence[Example]], list[list[str]]], examples: Sequence[Example], end: str
) -> list[list[str]]:
    """`best` translates one batch, whose longest source comes first."""
    found: dict[int, list[str]] = {}
    for group in windows(sorted(examples, key=lambda example: len(example.src)), _BATCH_SIZE):
        group.sort(key=lambda example: len(example.src), reverse=True)  # Ties keep their order.
        for example, tokens in zip(group, best(group), strict=True):
            found[example.line] = tokens[:-1] if tokens[-1:] == [end] else tokens
    return [found[example.line] for example in examples]
