"""What a replay of a step found out about its lines and its modules."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..datatypes.lines import Lines
from ..datatypes.rows import Share
from ..datatypes.states import Origin

NAMED_LINES = 5
STANDS_OUT_FACTOR = 2
# Per token. Even a blind guess among a million words costs only 14.
WRECKED_LOSS = 50


class Suspect(NamedTuple):
    """One row of a batch. Its numbers are NaN where they are unknown."""

    origin: Origin
    text: str
    share: float = math.nan  # Of the step's gradient.
    summed_loss: float = math.nan
    tokens: int = 0
    source_tokens: int = 0
    has_bad_input: bool = False  # Its word vectors or its features are not finite.
    last_line: int | None = None  # If the row is a document of several lines.
    position: str = ""  # Its place in the step, in words, for a row without an origin.


def suspects_of(lines: Lines, micro_batch: int | None = None) -> list[Suspect]:
    """`micro_batch` is the number, from 1, of the micro-batch that these lines make up."""
    texts, last_lines = lines.all_texts(), lines.all_last_lines()
    losses = lines.loss_stand_ins() or lines.summed_losses.tolist()
    return [
        Suspect(
            origin,
            texts[row],
            summed_loss=losses[row],
            tokens=int(lines.tokens[row]),
            source_tokens=int(lines.source_tokens[row]),
            last_line=last_lines[row],
            position=f"micro-batch {micro_batch}, row {row}" if micro_batch else "",
        )
        for row, origin in enumerate(lines.origins)
    ]


def as_shares(suspects: Sequence[Suspect]) -> list[Share]:
    """The first few suspects, for `finding.lines`."""
    return [Share(*suspect.origin, suspect.share) for suspect in suspects[:NAMED_LINES]]


@dataclass
class Evidence:
    """The result of one replay, on one rank or on all of them."""

    suspects: list[Suspect] = field(default_factory=list)
    batch: list[Suspect] = field(default_factory=list)  # Every row, suspect or not.
    culprit: str = ""  # The name of the first module to go bad.
    place: str = ""  # The same in words.
    caveats: list[str] = field(default_factory=list)
    failed: bool = False

    @classmethod
    def of_all_ranks(cls, by_rank: Sequence["Evidence"]) -> "Evidence":
        """The suspects with the largest shares come first."""
        whole = cls(failed=any(part.failed for part in by_rank))
        for rank, part in enumerate(by_rank):
            of_rank = f" of rank {rank}" if len(by_rank) > 1 else ""
            whole.suspects += [s._replace(position=s.position + of_rank) for s in part.suspects]
            whole.batch += [row._replace(position=row.position + of_rank) for row in part.batch]
            whole.caveats += [caveat for caveat in part.caveats if caveat not in whole.caveats]
            if part.place and not whole.place:
                whole.culprit = part.culprit
                whole.place = f"{part.place}, on rank {rank}" if len(by_rank) > 1 else part.place
        whole.suspects.sort(key=lambda one: -math.inf if math.isnan(one.share) else -one.share)
        return whole

    def loss_stands_out(self, suspects: Sequence[Suspect]) -> bool:
        """Whether the first suspect's own loss is far above that of the rest of the batch."""
        named = {suspect.position for suspect in suspects}
        others = [row.summed_loss for row in self.batch if row.position not in named]
        if not others or not all(map(math.isfinite, others)):
            return False
        return suspects[0].summed_loss > STANDS_OUT_FACTOR * max(others)
