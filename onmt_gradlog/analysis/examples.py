"""From lines of text to tokenised examples, as the model's training data was tokenised."""

import copy
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from onmt.transforms import TransformPipe, get_transforms_cls, make_transforms

from ..errors import UsageError
from ..util.messages import logger
from ..opennmt import release

MAX_TOKENS = 1024

_TOKENISERS = ("sentencepiece", "bpe", "onmt_tokenize", "inferfeats")
# These change the text too, but differently for each corpus, so only the user can know how.
_PER_CORPUS = ("prefix", "suffix", "normalize")


@dataclass(frozen=True)
class Example:
    """One input line. It has no tokens at all if either side of it is empty."""

    line: int
    src: list[str]
    tgt: list[str]
    features: list[list[str]] | None = None


@dataclass(frozen=True)
class Text:
    name: str  # For messages.
    lines: Iterable[str]


class Tokenizer:
    def __init__(self, opt: Namespace, vocabs: Any) -> None:
        self._opt = opt
        corpora = opt.data if isinstance(getattr(opt, "data", None), dict) else {}
        training = [corpus for name, corpus in corpora.items() if name != "valid"]
        used = training[0]["transforms"] if training else getattr(opt, "transforms", None) or []
        if skipped := [name for name in used if name in _PER_CORPUS]:
            logger.warning("gradlog applies no %s transform: do that beforehand", "/".join(skipped))

        # No sampling of pieces, and no seed, which would reset the training's generators.
        steady = copy.copy(opt)
        vars(steady).update(seed=-1, src_subword_alpha=0, tgt_subword_alpha=0)
        vars(steady).update(src_subword_nbest=1, tgt_subword_nbest=1)
        names = [name for name in used if name in _TOKENISERS]
        try:
            transforms = make_transforms(steady, get_transforms_cls(names), vocabs)
        except (OSError, ImportError, RuntimeError, ValueError) as error:
            raise UsageError(
                f"cannot set up the model's tokenisation ({', '.join(names)}): {error}. Its "
                "subword files must be where the training config named them, seen from this folder"
            ) from error
        self._pipe = TransformPipe.build_from(list(transforms.values()))

    def examples(self, src: Text, tgt: Text | None) -> Iterator[Example]:
        if tgt is None:
            for number, line in enumerate(src.lines, 1):
                yield self._example(number, src, line, src, None)
            return
        pairs = zip_longest(src.lines, tgt.lines)
        for number, (source, target) in enumerate(pairs, 1):
            if source is None or target is None:
                short, long = (src, tgt) if source is None else (tgt, src)
                raise UsageError(
                    f"{short.name} has {number - 1} lines and {long.name} has "
                    f"{number + sum(1 for _ in pairs)}; they must have one line per sentence pair"
                )
            yield self._example(number, src, source, tgt, target)

    def _example(
        self, number: int, src: Text, source: str, tgt: Text, target: str | None
    ) -> Example:
        source = source.lstrip("\ufeff").strip()
        # Batches need a target, so a line without one borrows a word that is never decoded.
        target_words = ["."] if target is None else release.split(target.lstrip("\ufeff"))
        if not source or not target_words:
            return Example(number, [], [])
        try:
            source, features = release.split_features(source, self._opt)
        except AssertionError as error:
            raise UsageError(f"{src.name}, line {number}: {error}") from error
        words = release.split(source)
        fields: dict[str, Any] = {"src": words, "src_original": words, "tgt": target_words}
        if features is not None:
            fields["src_feats"] = [release.split(feature) for feature in features]
        fields = self._pipe.apply(fields, is_train=False)
        if not fields["src"] or not fields["tgt"]:
            return Example(number, [], [])
        for text, tokens in ((src, fields["src"]), (tgt, fields["tgt"])):
            if len(tokens) > MAX_TOKENS:
                raise UsageError(
                    f"{text.name}, line {number}: {len(tokens):,} tokens, past the limit of "
                    f"{MAX_TOKENS:,}; give one sentence per line"
                )
        return Example(number, fields["src"], fields["tgt"], fields.get("src_feats"))
