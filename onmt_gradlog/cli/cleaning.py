"""`score -drop SHARE -cleaned DIR`: writes each corpus without its worst lines."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from ..analysis.examples import Corpus, Text
from ..analysis.line_ranking import DroppedLine, LineRanking
from ..errors import UsageError
from ..store.folder import whole_or_absent
from ..util.messages import printable
from ..util.overwriting import refuse_to_overwrite
from ..util.text import MAX_LINE, line_end
from .output import table_row, text_cell, writing

DROPPED = "dropped.tsv"
_COLUMNS = ("corpus", "line", "reason", "src", "tgt")


class Cleaning:
    """It checks its folder when it is made, so that no long job is scored for nothing."""

    def __init__(
        self, folder: str, share: float, corpora: Sequence[Corpus], protected: Sequence[str]
    ) -> None:
        """`protected` holds the files that must not be written over."""
        self.ranking = LineRanking()
        self._folder = Path(folder)
        self._share = share
        self._corpora = corpora
        names = [DROPPED, *(name for corpus in corpora for name, _ in _outputs(corpus))]
        for name, count in Counter(names).items():
            if os.path.basename(name) != name:
                raise UsageError(f"-cleaned: {name} cannot be a file's name; rename that corpus")
            if count > 1:
                raise UsageError(f"-cleaned: two files would both be named {name}; rename one")
            if (self._folder / name).is_dir():
                raise UsageError(f"-cleaned: {self._folder / name} exists and is not a file")
            refuse_to_overwrite("-cleaned", self._folder / name, protected)
        self.paths = [self._folder / name for name in names]
        with writing("-cleaned", folder, self._folder):
            if not os.access(folder, os.W_OK):
                raise UsageError(f"cannot write {folder}: Permission denied; name another -cleaned")

    def write(self) -> str:
        """Returns what to tell the user. No file gets its name until all of them are complete."""
        self.ranking.choose(round(self._share * self.ranking.lines))
        reasons: Counter[str] = Counter()
        with writing("-cleaned", self._folder, self._folder), ExitStack() as files:
            # It is entered first, so it is the last to get its name.
            table = files.enter_context(whole_or_absent(self._folder / DROPPED))
            table.write(table_row(_COLUMNS))
            for corpus in self._corpora:
                for name, text in _outputs(corpus):
                    copy = files.enter_context(whole_or_absent(self._folder / name))
                    _copy_without(text.name, self.ranking.dropped(corpus.name), copy)
                reasons.update(self._list_dropped(corpus, table))
            for path in self.paths:  # A new source must never stand beside an old target.
                path.unlink(missing_ok=True)
        why = ", ".join(f"{count:,} for {reason!r}" for reason, count in reasons.most_common())
        return printable(
            f"Dropped {reasons.total():,} of {self.ranking.lines:,} lines{why and ': '}{why}.\n"
            f"Wrote the other lines to {self._folder}. {self._folder / DROPPED} lists the dropped "
            "ones."
        )

    def _list_dropped(self, corpus: Corpus, table: BinaryIO) -> Iterator[str]:
        """Yields the reason of each line that it writes."""
        pairs = corpus.pairs()
        for line, reason in self.ranking.dropped(corpus.name):
            _, source, target = next(pair for pair in pairs if pair.line == line)
            cells = (corpus.name, str(line), reason, source, target or "")
            table.write(table_row([text_cell(cell) for cell in cells]))
            yield reason


def _outputs(corpus: Corpus) -> Iterator[tuple[str, Text]]:
    """The name of each cleaned file, and the text that it comes from."""
    for side, text in (("src", corpus.src), ("tgt", corpus.tgt)):
        if text is not None:
            is_of_config = corpus.settings is not None
            yield f"{corpus.name}.{side}" if is_of_config else os.path.basename(text.name), text


def _copy_without(path: str, dropped: Iterable[DroppedLine], copy: BinaryIO) -> None:
    numbers = (one.line for one in dropped)
    next_dropped, number, end = next(numbers, None), 1, line_end(path)
    # In Latin-1 each byte is one character, so the lines come through unchanged.
    with open(path, encoding="latin-1", newline=end) as file:
        while piece := file.readline(MAX_LINE):
            if number != next_dropped:
                copy.write(piece.encode("latin-1"))
            if piece.endswith(end):
                if number == next_dropped:
                    next_dropped = next(numbers, None)
                number += 1
