"""Patience for rules: one bad sample is noise, and one report is enough."""

from collections.abc import Iterable


class Streaks:
    def __init__(self, length: int) -> None:
        self.length = length
        self._counts: dict[str, int] = {}
        self._reported: set[str] = set()

    def update(self, suspects: Iterable[str]) -> list[str]:
        """The names that have now been suspects `length` times in a row, for the first time."""
        self._counts = {name: self._counts.get(name, 0) + 1 for name in suspects}
        due = [n for n, count in self._counts.items() if count >= self.length]
        due = [name for name in due if name not in self._reported]
        self._reported.update(due)
        return due
