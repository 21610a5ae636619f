"""From a batch's ids back to sentences of tokens."""

from typing import Any

from torch import Tensor

from ..records.rows import Sentence
from . import release
from ..capture.seq2seq import is_language_model

PADDING = "<blank>"


class Words:
    def __init__(self, model: Any, vocabs: Any) -> None:
        self._src = release.tokens_by_id(vocabs, "src")
        self._tgt = release.tokens_by_id(vocabs, "tgt")
        self.padding_id = self._tgt.index(PADDING)
        # A translation's target starts with <s>, which nothing predicts.
        self.first_target = 0 if is_language_model(model) else 1

    def target_length(self, tgt: Tensor) -> int:
        return release.batch_first(tgt).shape[1] - self.first_target

    def sentences(
        self, src: Tensor, tgt: Tensor, lengths: Tensor, limit: int | None = None
    ) -> list[Sentence]:
        """Takes the model's own arguments."""
        sources = release.batch_first(src)[:limit, :, 0].tolist()
        targets = release.batch_first(tgt)[:limit, self.first_target :, 0].tolist()
        sentences = []
        for source, target, length in zip(sources, targets, lengths[:limit].tolist(), strict=True):
            while target and target[-1] == self.padding_id:
                target.pop()
            sentences.append(
                Sentence([self._src[i] for i in source[:length]], [self._tgt[i] for i in target])
            )
        return sentences
