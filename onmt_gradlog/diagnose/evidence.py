"""What a replay found, and how a finding tells it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor

from ..datatypes.rows import Share
from ..datatypes.states import Origin
from ..util.messages import shortened

NAMED_LINES = 5
_SHOWN_OF_A_BATCH = 10


class Suspect(NamedTuple):
    origin: Origin
    text: str
    share: float

    def __str__(self) -> str:
        share = "" if math.isnan(self.share) else f"{self.share:.0%} "
        where = f"{self.origin}: " if any(self.origin) else ""
        sides = (shortened(side, 200) for side in self.text.split(" => ", 1))
        return f"  {share}{where}{' => '.join(sides)}"


@dataclass
class Evidence:
    suspects: list[Suspect] = field(default_factory=list)
    batch: list[Suspect] = field(default_factory=list)
    culprit: str = ""  # The name of the first module to go bad.
    place: str = ""  # The same in words.
    caveats: list[str] = field(default_factory=list)
    failed: bool = False

    @classmethod
    def of_all(cls, by_rank: Sequence["Evidence"]) -> "Evidence":
        whole = cls(failed=any(own.failed for own in by_rank))
        for rank, own in enumerate(by_rank):
            whole.suspects += own.suspects
            whole.batch += own.batch
            whole.caveats += [caveat for caveat in own.caveats if caveat not in whole.caveats]
            if own.place and not whole.place:
                whole.culprit = own.culprit
                whole.place = own.place + (f", on rank {rank}" if len(by_rank) > 1 else "")
        whole.suspects.sort(key=lambda one: -math.inf if math.isnan(one.share) else -one.share)
        return whole

    @property
    def lines(self) -> list[Share]:
        return [Share(*one.origin, one.share) for one in self.suspects[:NAMED_LINES]]

    def listing(self, title: str) -> list[str]:
        """The suspects under `title` or, if there is none, the start of the batch."""
        if self.suspects:
            everyone, limit = self.suspects, NAMED_LINES
        else:
            title, limit = "The batch:", _SHOWN_OF_A_BATCH
            everyone = [one._replace(origin=Origin(None, None)) for one in self.batch]
        rest = [f"  and {len(everyone) - limit:,} more"] * (len(everyone) > limit)
        return [title, *map(str, everyone[:limit]), *rest] if everyone else []


class Witness(Protocol):
    """Can run this rank's part of a step again."""

    def shares(self, gradients: Mapping[str, Tensor], norm: float) -> Evidence: ...

    def fault(self, loss_scale: float) -> Evidence: ...
