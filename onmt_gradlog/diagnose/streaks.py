"""Patience for rules: one bad sample is noise, and one report is enough."""

from collections.abc import Iterable


class Streaks:
    """Counts, for each name, how many times in a row it has been a suspect."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._counts: dict[str, int] = {}
        self._reported: set[str] = set()

    def update(self, suspects: Iterable[str]) -> list[str]:
        """Returns the names whose streak has now reached the length, for the first time."""
        self._counts = {name: self._counts.get(name, 0) + 1 for name in suspects}
        complete = [
            name
            for name, count in self._counts.items()
            if count >= self._length and name not in self._reported
        ]
        self._reported.update(complete)
        return complete


class Streak:
    """The same for one condition."""

    def __init__(self, length: int = 1) -> None:
        self._streaks = Streaks(length)

    def update(self, holds: bool) -> bool:
        """Returns whether it has now held that many times in a row, for the first time."""
        return bool(self._streaks.update(["condition"] if holds else []))
