"""OpenNMT-py 3.x: batches are dicts, and the batch is the first axis."""

import inspect
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from . import release
from .generation import RETIRED_KEYS, SIZE_KEYS, Fields, Generation, numbered, refuse_feature_files


class Generation3(Generation):
    """Its vocabularies are pyonmttok's, which its checkpoints hold as lists of tokens."""

    is_time_first = False
    renamed_keys = RETIRED_KEYS | SIZE_KEYS

    def encoder_output(self, returned: Sequence[Any]) -> Tensor:
        return returned[0]

    def model_inputs(self, batch: Any) -> tuple[Tensor, Tensor, Tensor]:
        return batch["src"], batch["tgt"], batch["srclen"]

    def copy_inputs(self, batch: Any) -> tuple[Tensor, Tensor]:
        return batch["src_map"], batch["alignment"]

    def origins(self, batch: Any) -> tuple[list[str] | None, list[int] | None]:
        numbers = batch.get("cid_line_number", batch.get("indices"))  # The second is before 3.4.
        return batch.get("cid"), numbers.tolist() if isinstance(numbers, Tensor) else numbers

    def best(self, translator: Any, batch: Any) -> list[tuple[list[int], list[str]]]:
        results = translator.translate_batch(batch, attn_debug=False)
        ids = [candidates[0].tolist() for candidates in results["predictions"]]
        copied = [vocab.ids_to_tokens for vocab in batch.get("src_ex_vocab", ())]
        return list(zip(ids, copied or [[] for _ in ids], strict=True))

    def make_batch(
        self, examples: Sequence[Fields], vocabs: Any, copy_attn: bool, device: torch.device
    ) -> Any:
        text = import_module("onmt.inputters.text_utils")
        rows = [text.numericalize(vocabs, text.clean_example(e)) for e in numbered(examples)]
        if copy_attn:
            rows = [text._addcopykeys(vocabs, row) for row in rows]
        if "device" in inspect.signature(text.tensorify).parameters:
            return text.tensorify(vocabs, [(row, 0) for row in rows], device)
        batch = text.tensorify(vocabs, rows)
        return {key: v.to(device) if isinstance(v, Tensor) else v for key, v in batch.items()}

    def vocabularies_of(self, holder: Any) -> Any:
        return getattr(holder, "vocabs", None)

    def tokens_by_id(self, vocabs: Any, side: str) -> list[str]:
        return list(vocabs[side].ids_to_tokens)

    def split(self, line: str) -> list[str]:
        """Since 3.5 only a space splits: two enclose an empty token, and a tab is a letter."""
        line = line.strip()
        return line.split(" ") if line and release.VERSION >= (3, 5) else line.split()

    def split_features(self, line: str, opt: Namespace) -> tuple[str, list[str] | None]:
        refuse_feature_files(opt)
        if not getattr(opt, "n_src_feats", 0):
            return line, None
        parse = import_module("onmt.inputters.text_utils").parse_features
        return parse(line, opt.n_src_feats, opt.src_feats_defaults)

    def checkpoint_vocabularies(self, checkpoint: dict[str, Any]) -> Any:
        return import_module("onmt.inputters.inputter").dict_to_vocabs(checkpoint["vocab"])

    def training_loss(self, opt: Namespace, model: nn.Module, vocabs: Any) -> nn.Module:
        return import_module("onmt.utils.loss").LossCompute.from_opts(opt, model, vocabs["tgt"])
