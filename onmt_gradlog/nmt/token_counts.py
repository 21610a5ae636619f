"""Counts, in some steps' batches, the unknown tokens and the targets that copy their source."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property, partial

import numpy as np
from numpy import ndarray
from torch import Tensor

from ..analysis.adapter_protocol import Adapter
from ..datatypes.states import Origin
from ..diagnose.facts import TokenCounts, TokenReport, UnknownWords
from ..measure.values import start_copy_to_host
from ..training.quantity import Outputs, Quantity, Setup, StepContext
from ..training.schedule import Due
from .accumulation import Accumulation
from .corpus_text import CorpusText
from .model_calls import ModelCall

FIRST_STEPS, INTERVAL = 10, 20
_SPECIAL_TOKENS = ("<s>", "</s>")
_NO_ID = -1


class TokenCounter(Quantity):
    """It looks at a launch's first steps, and later at every few, since corpora take turns."""

    name = "the counts of unknown tokens"

    def __init__(
        self, setup: Setup, adapter: Adapter, passes: Accumulation, text: CorpusText
    ) -> None:
        super().__init__(setup)
        self._adapter = adapter
        self._vocabulary = adapter.vocabulary
        self._passes = passes
        self._text = text
        self._source: tuple[ModelCall, Tensor] | None = None  # Of the step's latest batch.

    def is_due(self, step: int, due: Due) -> bool:
        return step < self.setup.schedule.first_step + FIRST_STEPS or step % INTERVAL == 0

    def hook_forward(self, hooks: ExitStack) -> None:
        call = self._passes.current
        if call.chunk == 0:
            self._source = call, start_copy_to_host(call.batch.src)

    def on_gradients(self, step: StepContext) -> Outputs:
        latest, self._source = self._source, None
        if latest is None:
            return
        call, padded_sources = latest
        if call.token_results is None or call.source_lengths is None:
            return
        lengths = call.source_lengths.tolist()
        sources = [row[:n] for row, n in zip(padded_sources.numpy(), lengths, strict=True)]
        targets = [row[row != self._vocabulary.padding] for row in call.token_results.gold]
        origins = call.batches.origins(call.native) or [Origin(None, None)] * len(sources)
        by_corpus = defaultdict(list)
        for origin, source, target in zip(origins, sources, targets, strict=True):
            by_corpus[origin.corpus].append((origin, source, target))
        yield TokenReport([self._count(*zip(*rows, strict=True)) for rows in by_corpus.values()])

    def _count(
        self, origins: Sequence[Origin], sources: Sequence[ndarray], targets: Sequence[ndarray]
    ) -> TokenCounts:
        sides = {"src": sources}
        copies = 0
        if not self._adapter.is_language_model:
            copies = sum(map(self._is_copy, origins, sources, targets))
            if not self._adapter.copies_words:  # Else an unknown target word can still be copied.
                sides["tgt"] = targets
        tokens, unknown = {}, {}
        for side, rows in sides.items():
            ids = self._words(side, np.concatenate(rows))
            tokens[side] = len(ids)
            unknown[side] = int((ids == self._id_of(side, self._vocabulary.unknown)).sum())
        look_up = partial(self._unknown_words, origins)
        return TokenCounts(origins[0].corpus, tokens, unknown, len(origins), copies, look_up)

    def _is_copy(self, origin: Origin, source: ndarray, target: ndarray) -> bool:
        if abs(len(source) - len(target)) > len(_SPECIAL_TOKENS):
            return False
        source, target = self._words("src", source), self._words("tgt", target)
        if not np.array_equal(self._as_target_ids[source], target):
            return False
        # Unknown tokens all look alike, so then only the files can tell.
        is_unknown = target == self._id_of("tgt", self._vocabulary.unknown)
        return bool(len(target)) and (is_unknown.mean() <= 0.5 or self._text.is_copy(origin))

    def _words(self, side: str, ids: ndarray) -> ndarray:
        for token in _SPECIAL_TOKENS:
            ids = ids[ids != self._id_of(side, token)]
        return ids

    def _id_of(self, side: str, token: str) -> int:
        return self._ids[side].get(token, _NO_ID)

    @cached_property
    def _ids(self) -> dict[str, dict[str, int]]:
        sides = {"src": self._vocabulary.src, "tgt": self._vocabulary.tgt}
        return {side: {word: i for i, word in enumerate(words)} for side, words in sides.items()}

    @cached_property
    def _as_target_ids(self) -> ndarray:
        """For each source id, the target id of the same token."""
        unknown = self._id_of("tgt", self._vocabulary.unknown)
        return np.array([self._ids["tgt"].get(word, unknown) for word in self._vocabulary.src])

    def _unknown_words(self, origins: Sequence[Origin], side: str) -> UnknownWords:
        text = self._text.tokens(origins, side)
        unknown = Counter(token for token in text if token not in self._ids[side])
        return UnknownWords([token for token, _ in unknown.most_common()], text, [*self._ids[side]])
