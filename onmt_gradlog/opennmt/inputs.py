"""Turns the ways in which OpenNMT fails on a user's files into messages, or mends them."""

import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import GradlogError, UsageError
from ..util.messages import logger
from ..util.shadow import shadow
from . import loading as checkpoints


@contextmanager
def checked_inputs() -> Iterator[None]:
    checkpoints.allow_opennmt_classes()
    with ExitStack() as stand_ins:
        for module, name, wrapper in (
            ("onmt.train_single", "load_checkpoint", _load_checkpoint),
            ("onmt.bin.train", "load_checkpoint", _load_checkpoint),
            ("onmt.inputters.inputter", "_read_vocab_file", _read_vocabulary),
        ):
            if plain := getattr(sys.modules.get(module), name, None):
                stand_in = {name: partial(wrapper, plain)}
                stand_ins.enter_context(shadow(sys.modules[module], **stand_in))
        try:
            yield
        except (AssertionError, OSError, ValueError) as error:
            origin = traceback.extract_tb(error.__traceback__)[-1]
            is_check = Path(origin.filename).match("onmt/utils/parse.py")
            if isinstance(error, GradlogError) or not (
                is_check or origin.name == "_validate_options"
            ):
                raise
            message = " ".join(str(error).split()) or str(origin.line)
            cure = " Run onmt_build_vocab first." if "vocab file" in message else ""
            raise UsageError(f"OpenNMT refuses this config: {message}{cure}") from error


def _load_checkpoint(plain: Callable[..., Any], ckpt_path: str) -> Any:
    return checkpoints.read(ckpt_path, plain)


def _read_vocabulary(plain: Callable[..., Any], path: str, *args: Any, **kwargs: Any) -> Any:
    """From a double space, `onmt_build_vocab` writes a blank token, which stock cannot read."""
    try:
        return plain(path, *args, **kwargs)
    except IndexError as error:
        lines = Path(path).read_bytes().splitlines(keepends=True)
        kept = [line for line in lines if len(line.decode().split()) > 1]
        if not kept:
            raise UsageError(f"the vocabulary {path} has no tokens") from error
    logger.warning(
        "%s has %d blank token(s), on which onmt_train crashes; they count as <unk> here. "
        "Remove the double spaces and empty lines from the corpus",
        path,
        len(lines) - len(kept),
    )
    with tempfile.NamedTemporaryFile() as mended:
        mended.writelines(kept)
        mended.flush()
        return plain(mended.name, *args, **kwargs)
