"""Glob matching over parameter and state names."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from .messages import nearest


def matches(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)


def unmatched(key: str, globs: Iterable[str], names: Collection[str], noun: str) -> list[str]:
    """A problem for each of the option `key`'s globs that matches none of `names`."""
    return [
        f"{key}: '{glob}' matches no {noun}; the nearest name is {nearest(glob, names)}"
        for glob in globs
        if not any(fnmatchcase(name, glob) for name in names)
    ]
