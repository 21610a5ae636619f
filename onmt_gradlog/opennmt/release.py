"""What differs between releases of OpenNMT-py. The rest of the adapter sees one layout."""

import inspect
import re
import sys
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import MissingFramework, UsageError

try:
    import onmt
except ImportError as error:
    cure = "; it has no release for Python 3.13 or later" if sys.version_info >= (3, 13) else ""
    raise MissingFramework(
        f"this needs OpenNMT-py, which cannot be imported ({error}){cure}"
    ) from error

TESTED = ("3.5.1", "3.5.0", "3.4.3", "3.3.0", "3.2.0", "3.1.1", "3.0.4", "2.3.0", "2.2.0")
NAME = str(getattr(onmt, "__version__", "unknown"))
VERSION = tuple(int(part) for part in re.findall(r"\d+", NAME)[:3]) or (3, 5, 1)

USES_TORCHTEXT = TIME_FIRST = VERSION < (3,)
# The 2.x bridge reshapes across the batch, so a sentence's result depends on its neighbours.
BRIDGE_MIXES_SENTENCES = VERSION < (3,)
SPARSEMAX_LOSS_CRASHES = GATE_NEEDS_INPUT_FEED = VERSION >= (3,)
# 3.0 starts its all-reduce and never waits for it, so each rank steps with whatever has arrived.
ALL_REDUCE_RACES = VERSION[:2] == (3, 0)
ALL_REDUCE_AVERAGES = VERSION >= (3,)
READS_BLOCKS_OF_LINES = VERSION >= (3, 1)
BATCHES_NAME_CORPORA = VERSION >= (3, 4)
COPY_FAILS_ON_A_GPU = VERSION[:2] == (3, 5)
SOME_CHECKPOINTS_DO_NOT_LOAD = VERSION >= (3, 2)

_SIZE_KEYS = {
    "rnn_size": "hidden_size",
    "enc_rnn_size": "enc_hid_size",
    "dec_rnn_size": "dec_hid_size",
}
# Keys that this release ignores, and the ones that it reads instead.
RENAMED_KEYS = {
    **({new: old for old, new in _SIZE_KEYS.items()} if USES_TORCHTEXT else _SIZE_KEYS),
    "fix_word_vecs_enc": "freeze_word_vecs_enc",
    "fix_word_vecs_dec": "freeze_word_vecs_dec",
    "brnn": "encoder_type: brnn",
    "epochs": "train_steps",
    "gpuid": "gpu_ranks",
    "fp16": "model_dtype: fp16",
}

_SEAM = (
    "onmt.bin.train:single_main",
    "onmt.bin.train:_get_parser",
    "onmt.train_single:build_trainer",
    "onmt.trainer:Trainer._gradient_accumulation",
    "onmt.transforms:make_transforms",
    "onmt.utils.optimizers:Optimizer.step",
)


def require_seam() -> None:
    for place in _SEAM:
        try:
            resolve_name(place)
        except (ImportError, AttributeError) as error:
            raise UsageError(
                f"OpenNMT-py {NAME} lacks {place.replace(':', '.')}, which onmt-gradlog needs "
                f"({error}); it works with {', '.join(TESTED)}"
            ) from error


def untested_warning() -> str | None:
    if NAME in TESTED:
        return None
    return (
        f"onmt-gradlog is not tested with OpenNMT-py {NAME}, only with {', '.join(TESTED)}: "
        "compare a short seeded run with onmt_train's before you rely on it"
    )


def truncation_crashes() -> bool:
    patched = getattr(onmt.trainer, "STEPS_PER_CHUNK", False)  # Set by our truncated-BPTT patch.
    return VERSION >= (3, 1, 2) and not patched


# Tensors and batches


def batch_first(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1) if TIME_FIRST else tensor


def encoder_output(returned: Sequence[Any]) -> Tensor:
    return returned[1 if USES_TORCHTEXT else 0]


def attention_is_time_first(input_feed: bool) -> bool:
    return TIME_FIRST or input_feed


def model_inputs(batch: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Source, target and source lengths, in the order and layout that the model takes."""
    if USES_TORCHTEXT:
        return batch.src[0], batch.tgt, batch.src[1]
    return batch["src"], batch["tgt"], batch["srclen"]


def copy_inputs(batch: Any) -> tuple[Tensor, Tensor]:
    """Which words of its source each position holds, and which of them each target could copy."""
    return (
        (batch.src_map, batch.alignment)
        if USES_TORCHTEXT
        else (batch["src_map"], batch["alignment"])
    )


def origins(batch: Any) -> tuple[list[str] | None, list[int] | None]:
    """The corpora, and the line numbers as the reader counts them."""
    fields = vars(batch) if USES_TORCHTEXT else batch
    numbers = fields.get("cid_line_number", fields.get("indices"))
    return fields.get("cid"), numbers.tolist() if isinstance(numbers, Tensor) else numbers


def best(translator: Any, batch: Any) -> list[tuple[list[int], list[str]]]:
    """For each row, the ids of its best translation, and the words that it could copy."""
    if USES_TORCHTEXT:
        vocabs = batch.dataset.src_vocabs
        results = translator.translate_batch(batch, vocabs, attn_debug=False)
        copied = [vocab.itos for vocab in vocabs]
    else:
        results = translator.translate_batch(batch, attn_debug=False)
        copied = [vocab.ids_to_tokens for vocab in batch.get("src_ex_vocab", ())]
    ids = [candidates[0].tolist() for candidates in results["predictions"]]
    return list(zip(ids, copied or [[]] * len(ids), strict=True))


# Text


def split(line: str) -> list[str]:
    """Since 3.5 only a space splits: two enclose an empty token, and a tab is a letter."""
    line = line.strip()
    return line.split(" ") if line and VERSION >= (3, 5) else line.split()


def vocabularies_of(holder: Any) -> Any:
    return getattr(holder, "fields" if USES_TORCHTEXT else "vocabs", None)


def tokens_by_id(vocabs: Any, side: str) -> list[str]:
    if USES_TORCHTEXT:
        return list(vocabs[side].base_field.vocab.itos)
    return list(vocabs[side].ids_to_tokens)


def split_features(line: str, opt: Namespace) -> tuple[str, list[str] | None]:
    """A source line without its word features, and a line for each feature."""
    if getattr(opt, "src_feats_vocab", None):
        raise UsageError(f"OpenNMT-py {NAME} keeps word features in files that cannot be traced")
    if not getattr(opt, "n_src_feats", 0):
        return line, None
    parse = import_module("onmt.inputters.text_utils").parse_features
    return parse(line, opt.n_src_feats, opt.src_feats_defaults)


def make_batch(
    examples: Sequence[dict[str, Any]], vocabs: Any, copy_attn: bool, device: torch.device
) -> Any:
    """OpenNMT's own batch from tokenised examples, which must have the longest source first."""
    examples = [
        {**e, "indices": i, "cid": "", "cid_line_number": 0} for i, e in enumerate(examples)
    ]
    if USES_TORCHTEXT:
        fields = {name: field for name, field in vocabs.items() if name != "align"}
        unchanged = import_module("onmt.transforms").TransformPipe.build_from([])
        adapter = import_module("onmt.inputters.corpus").DatasetAdapter(fields, is_train=False)
        dataset = adapter([(example, unchanged, "") for example in examples])
        return import_module("torchtext.data").Batch(dataset.examples, dataset, device)

    text = import_module("onmt.inputters.text_utils")
    examples = [text.numericalize(vocabs, text.clean_example(example)) for example in examples]
    if copy_attn:
        examples = [text._addcopykeys(vocabs, example) for example in examples]
    if "device" in inspect.signature(text.tensorify).parameters:
        return text.tensorify(vocabs, [(example, 0) for example in examples], device)
    batch = text.tensorify(vocabs, examples)
    return {key: v.to(device) if isinstance(v, Tensor) else v for key, v in batch.items()}


# Checkpoints


def checkpoint_classes() -> list[Any]:
    """The classes and functions, besides torch's own, that this release pickles."""
    if not USES_TORCHTEXT:
        return [Namespace]
    places = (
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
    found = (getattr(import_module(p.split(":")[0]), p.split(":")[1], None) for p in places)
    return [Namespace, *filter(None, found)]


def checkpoint_vocabularies(checkpoint: dict[str, Any]) -> Any:
    if USES_TORCHTEXT:
        return checkpoint["vocab"]
    return import_module("onmt.inputters.inputter").dict_to_vocabs(checkpoint["vocab"])


def empty_model(opt: Namespace, vocabs: Any) -> nn.Module:
    build = import_module("onmt.model_builder").build_base_model
    on_gpu = [False] if "gpu" in inspect.signature(build).parameters else []
    return build(opt, vocabs, *on_gpu)


def training_loss(opt: Namespace, model: nn.Module, vocabs: Any) -> nn.Module:
    losses = import_module("onmt.utils.loss")
    if USES_TORCHTEXT:
        return losses.build_loss_compute(model, vocabs["tgt"].base_field, opt)
    return losses.LossCompute.from_opts(opt, model, vocabs["tgt"])
