"""The training corpora that a config names. OpenNMT-py and Eole name them alike."""

import os

from ..analysis.examples import Corpus, Text
from ..errors import UsageError
from .config_checks import data_problems, transforms_of


def training_corpora(config: object, config_path: str) -> list[Corpus]:
    """`config` is the content of the file at `config_path`."""
    content = config if isinstance(config, dict) else {}
    data = content.get("data")
    if not isinstance(data, dict) or not data.keys() - {"valid"}:
        raise UsageError(f"{config_path} names no training corpus under data")
    if problems := [f"{config_path}: {problem}" for problem in data_problems(data)]:
        raise UsageError(*problems)
    corpora = []
    for name, corpus in data.items():
        if name == "valid":
            continue
        if not corpus.get("path_src"):
            raise UsageError(f"{config_path}: data.{name} has no path_src")
        src = _text(corpus["path_src"])
        tgt = _text(corpus["path_tgt"]) if corpus.get("path_tgt") else None
        settings = corpus | {"transforms": transforms_of(corpus, content.get("transforms"))}
        corpora.append(Corpus(src, tgt, str(name), settings))
    return corpora


def _text(path: str) -> Text:
    return Text.of_file(os.path.expandvars(path))
