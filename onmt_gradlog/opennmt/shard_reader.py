"""Reads the shards of OpenNMT-py 1.x as it does, and notes where each sentence came from.

`onmt_preprocess` cuts a corpus into shards of `shard_size` lines, and saves that size nowhere. An
example knows only its place in its shard, which counts the lines that were filtered out too. So
the highest place shows the size, unless the shard's last lines were among those.
"""

import os
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from onmt.inputters.inputter import DatasetLazyIter
from torchtext.data import RawField

from ..datatypes.states import Origin
from ..util.messages import logger
from ..util.safe_loading import allow_classes, loading_safely
from .allow_list import FIELDS, SHARDS, classes_at

_ORIGINS = "gradlog_origins"


class ShardReader(DatasetLazyIter):
    """It keeps no state elsewhere, since with several GPUs it is sent to a process of its own."""

    fields: dict[str, Any]

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._extents: list[int] = []  # The highest place, from 1, in each of the first two shards.
        self._shard_size: int | None = None
        if self.yield_raw_example:  # Several corpora are mixed, and their batches are made later.
            self.fields = {**self.fields, _ORIGINS: RawField()}

    def _iter_dataset(self, path: str) -> Iterator[Any]:
        allow_classes(classes_at(FIELDS + SHARDS))
        start, items = None, super()._iter_dataset(path)
        with loading_safely():  # It opens the shard for its first item.
            first = list(islice(items, 1))
        for item in chain(first, items):
            if self.is_train:
                corpus, offset = start = start or self._start_of(path)
                if self.yield_raw_example:
                    setattr(item, _ORIGINS, Origin(corpus, offset + item.indices + 1))
                else:
                    places = item.indices.tolist()
                    setattr(item, _ORIGINS, [Origin(corpus, offset + i + 1) for i in places])
            yield item

    def _start_of(self, path: str) -> tuple[str, int]:
        """The name that this shard's origins carry, and the number of lines before the shard."""
        *_, corpus, number, _ = path.split(".")
        if int(number) == len(self._extents) < 2:
            self._extents.append(1 + max(example.indices for example in self.dataset.examples))
            if len(self._extents) == 2:
                self._settle_shard_size()
        if int(number) > 0 and self._shard_size is None:
            return os.path.basename(path), 0
        return corpus.removeprefix("train_"), int(number) * (self._shard_size or 0)

    def _settle_shard_size(self) -> None:
        """A size counts if both shards show it, or if it is a round number, as people choose."""
        size = max(self._extents)
        if min(self._extents) == size or size % 10 == 0:
            self._shard_size = size
        else:
            logger.info(
                "gradlog cannot tell how many lines each shard was cut from. After the first "
                "shard, it names a sentence by its shard and by its line in that shard, from 1"
            )
