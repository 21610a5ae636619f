"""One call of a translation model in training, and what its criterion made of the result."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy import ndarray
from torch import Tensor, nn

from ..analysis.adapter_protocol import Batch
from ..capture.token_losses import gold_log_probs
from ..measure.values import start_copy_to_host
from ..util.error_trap import ErrorTrap
from .host import Batches


class TokenResults(NamedTuple):
    """What the criterion saw. Both are (sentences, time), on the host."""

    gold: ndarray
    log_probs: ndarray


@dataclass(eq=False)
class ModelCall:
    """All that it takes to repeat the call. With `truncated_decoder`, a batch has several."""

    batches: Batches
    native: object
    args: tuple[object, ...]
    kwargs: dict[str, object]
    chunk: int
    decoder_state: dict[str, object]  # As the chunk before this one left it.
    rewind: Callable[[], None]
    autocast: Callable[[], AbstractContextManager[object]]
    reached_backward: bool = False
    is_counted: bool = False  # The trainer does not count a call that ran out of memory.
    source_lengths: Tensor | None = None  # This and the next are on their way to the host.
    source_ids: Tensor | None = None
    _trap: ErrorTrap = field(default_factory=ErrorTrap)
    # The criterion's calls, on their way to the host. A loss in shards makes several.
    _gold: list[Tensor] = field(default_factory=list)
    _log_probs: list[Tensor] = field(default_factory=list)

    @cached_property
    def batch(self) -> Batch:
        return self.batches.as_called(self.native, self.args, self.kwargs, self.chunk)

    def listen_to(self, criterion: nn.Module, hooks: ExitStack) -> None:
        """This adds no pass over the vocabulary, and no wait for the device."""
        hooks.enter_context(criterion.register_forward_hook(self._trap.hook(self._keep)))

    @cached_property
    def token_results(self) -> TokenResults | None:
        """None if a fork's loss does not call the criterion once for each token."""
        self._trap.raise_if_failed()
        if not self._gold or self._tokens_seen() != self.batch.gold.numel():
            return None
        return TokenResults(self._by_sentence(self._gold), self._by_sentence(self._log_probs))

    def _keep(self, criterion: nn.Module, args: tuple[Tensor, ...], loss: Tensor) -> None:
        if self._tokens_seen() >= self.batch.gold.numel():  # As for a second output head.
            return
        scores, gold = args[0], args[-1]
        # Copy attention's criterion returns minus each token's log-probability.
        log_probs = -loss.detach() if len(args) == 3 else gold_log_probs(scores, gold, loss)
        self._log_probs.append(start_copy_to_host(log_probs.float()))
        self._gold.append(start_copy_to_host(gold))
        if self.source_lengths is None:
            self.source_lengths = start_copy_to_host(self.batch.src_lengths)
            self.source_ids = start_copy_to_host(self.batch.src)

    def _tokens_seen(self) -> int:
        return sum(map(len, self._gold))

    def _by_sentence(self, parts: list[Tensor]) -> ndarray:
        flat = np.concatenate([part.numpy() for part in parts])
        sentences, time = self.batch.gold.shape
        if self.batches.is_time_first:
            return flat.reshape(time, sentences).T
        return flat.reshape(sentences, time)
