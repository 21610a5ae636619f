"""The classes that old releases pickle into their files."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

# The fields, which are in the checkpoints of 1.x and 2.x.
FIELDS = (
    "functools:partial",
    "collections:Counter",
    "torchtext.vocab:Vocab",
    "torchtext.data.field:Field",
    "torchtext.data.field:RawField",
    "torchtext.data.utils:_split_tokenizer",
    "onmt.inputters.inputter:AlignField",
    "onmt.inputters.inputter:make_src",
    "onmt.inputters.inputter:make_tgt",
    "onmt.inputters.text_dataset:TextMultiField",
    "onmt.inputters.text_dataset:_feature_tokenize",
)
# What 1.x adds, for its shards and for input other than text.
SHARDS = (
    "torchtext.data.example:Example",
    "onmt.inputters.dataset_base:Dataset",
    "onmt.inputters.text_dataset:text_sort_key",
    "onmt.inputters.image_dataset:batch_img",
    "onmt.inputters.image_dataset:img_sort_key",
    "onmt.inputters.audio_dataset:AudioSeqField",
    "onmt.inputters.audio_dataset:audio_sort_key",
    "onmt.inputters.vec_dataset:VecSeqField",
    "onmt.inputters.vec_dataset:vec_sort_key",
)


def classes_at(places: Sequence[str]) -> list[Any]:
    """Each place is "module:name". Not every release of a generation has them all."""
    found = []
    for place in places:
        module, name = place.split(":")
        if hasattr(import_module(module), name):
            found.append(getattr(import_module(module), name))
    return found
