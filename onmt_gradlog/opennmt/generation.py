"""What each generation of OpenNMT-py does in its own way, behind one interface."""

import inspect
from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..errors import UsageError

# A line's tokens by field, such as {"src": [...], "tgt": [...]}.
Fields = dict[str, Any]


class Generation(ABC):
    """The layout of tensors, the form of batches, and the content of checkpoints."""

    is_time_first: ClassVar[bool]  # Whether tensors are (time, batch, ...).
    # Keys that it ignores, and the ones that it reads instead.
    renamed_keys: ClassVar[Mapping[str, str]]
    # The functions that we stand in for or call. A fork that lacks one is refused.
    needed_functions: ClassVar[tuple[str, ...]] = (
        "onmt.bin.train:single_main",
        "onmt.bin.train:_get_parser",
        "onmt.train_single:build_trainer",
        "onmt.trainer:Trainer._gradient_accumulation",
        "onmt.transforms:make_transforms",
        "onmt.utils.optimizers:Optimizer.step",
    )

    def batch_first(self, tensor: Tensor) -> Tensor:
        """From the model's layout to (batch, time, ...), or back."""
        return tensor.transpose(0, 1) if self.is_time_first else tensor

    @abstractmethod
    def encoder_output(self, returned: Sequence[Any]) -> Tensor:
        """The states, among what an encoder returns."""

    @abstractmethod
    def model_inputs(self, batch: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Source, target and source lengths, in the order and layout that the model takes."""

    @abstractmethod
    def copy_inputs(self, batch: Any) -> tuple[Tensor, Tensor]:
        """Which word of its source each position holds, and which word each target could copy."""

    @abstractmethod
    def origins(self, batch: Any) -> tuple[list[str] | None, list[int] | None]:
        """The corpus of each row, and its line's number as the reader counts, where known."""

    @abstractmethod
    def best(self, translator: Any, batch: Any) -> list[tuple[list[int], list[str]]]:
        """For each row, the ids of its best translation, and the words that it could copy."""

    @abstractmethod
    def make_batch(
        self, examples: Sequence[Fields], vocabs: Any, copy_attn: bool, device: torch.device
    ) -> Any:
        """OpenNMT's own batch. The longest source must come first."""

    @abstractmethod
    def vocabularies_of(self, holder: Any) -> Any:
        """Those that a saver or a scorer holds, or None."""

    @abstractmethod
    def tokens_by_id(self, vocabs: Any, side: str) -> list[str]: ...

    def split(self, line: str) -> list[str]:
        return line.split()

    def split_features(self, line: str, opt: Namespace) -> tuple[str, list[str] | None]:
        """A source line without its word features, and a line for each feature."""
        return line, None

    def checkpoint_classes(self) -> list[Any]:
        """The classes and functions, besides torch's own, that it pickles."""
        return [Namespace]

    @abstractmethod
    def checkpoint_vocabularies(self, checkpoint: dict[str, Any]) -> Any: ...

    def empty_model(self, opt: Namespace, vocabs: Any) -> nn.Module:
        build = import_module("onmt.model_builder").build_base_model
        if "gpu" in inspect.signature(build).parameters:
            return build(opt, vocabs, False)
        return build(opt, vocabs)

    @abstractmethod
    def training_loss(self, opt: Namespace, model: nn.Module, vocabs: Any) -> nn.Module: ...


# Keys from before 2.0, with what has taken their place.
RETIRED_KEYS = {
    "fix_word_vecs_enc": "freeze_word_vecs_enc",
    "fix_word_vecs_dec": "freeze_word_vecs_dec",
    "brnn": "encoder_type: brnn",
    "epochs": "train_steps",
    "gpuid": "gpu_ranks",
    "fp16": "model_dtype: fp16",
}
# What 3.0 renamed.
SIZE_KEYS = {
    "rnn_size": "hidden_size",
    "enc_rnn_size": "enc_hid_size",
    "dec_rnn_size": "dec_hid_size",
}


def numbered(examples: Sequence[Fields]) -> list[Fields]:
    """With the fields that a corpus reader would have added."""
    return [
        {**example, "indices": index, "cid": "", "cid_line_number": 0}
        for index, example in enumerate(examples)
    ]


def refuse_feature_files(opt: Namespace) -> None:
    if getattr(opt, "src_feats_vocab", None):
        raise UsageError("this release keeps word features in files that cannot be traced")
