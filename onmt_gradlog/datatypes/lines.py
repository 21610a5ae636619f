"""The training lines of a batch or a step: where each came from, and its loss."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
from numpy import ndarray

from .states import Origin


@dataclass
class Lines:
    """Each field has one entry for each row, in the order of the batch."""

    origins: Sequence[Origin]
    tokens: ndarray  # The target tokens that the loss covers; 0 where that is unknown.
    summed_losses: ndarray  # Minus the log-probability of those tokens; NaN where unknown.
    source_tokens: ndarray  # 0 where there is no source.
    # The ids of all the rows' target tokens, row after row, without padding.
    target_ids: ndarray = field(default_factory=lambda: np.zeros(0, int), repr=False)
    # These two cost more, and only a finding needs them.
    texts: Callable[[], Sequence[str]] = field(default=list, repr=False)
    # The last line of each row, or None. It differs from the first where a row is a document.
    last_lines: Callable[[], Sequence[int | None]] = field(default=list, repr=False)
    # Where the losses are unknown, numbers that grow with them, to compare the rows by.
    loss_stand_ins: Callable[[], Sequence[float]] = field(default=list, repr=False)
    source_ids: Callable[[], Sequence[ndarray]] = field(default=list, repr=False)  # By row.
    row_axis: int = 0  # The axis over the rows, in the tokens that the model looks up.

    def __len__(self) -> int:
        return len(self.origins)

    @property
    def losses(self) -> ndarray:
        """Per token."""
        return self.summed_losses / np.where(self.tokens > 0, self.tokens, np.nan)

    @classmethod
    def without_losses(cls, origins: Sequence[Origin]) -> "Lines":
        count = len(origins)
        return cls(origins, np.zeros(count, int), np.full(count, np.nan), np.zeros(count, int))

    @classmethod
    def joined(cls, parts: Sequence["Lines"]) -> "Lines":
        if len(parts) == 1:
            return parts[0]
        return cls(
            [origin for part in parts for origin in part.origins],
            np.concatenate([part.tokens for part in parts]),
            np.concatenate([part.summed_losses for part in parts]),
            np.concatenate([part.source_tokens for part in parts]),
            np.concatenate([part.target_ids for part in parts]),
            lambda: list(chain.from_iterable(part.all_texts() for part in parts)),
            lambda: list(chain.from_iterable(part.all_last_lines() for part in parts)),
            source_ids=lambda: list(chain.from_iterable(part.source_ids() for part in parts)),
        )

    def all_texts(self) -> Sequence[str]:
        return self.texts() or [""] * len(self)

    def all_last_lines(self) -> Sequence[int | None]:
        return self.last_lines() or [None] * len(self)
