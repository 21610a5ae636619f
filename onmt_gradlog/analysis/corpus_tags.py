"""What a training corpus did to its text beside splitting it: `prefix`, `suffix` and `normalize`.

A multilingual model was trained with a tag on each line, and means nothing without it. So we add
the tag, unless the user has done so already.
"""

from collections.abc import Mapping
from typing import cast

from ..errors import UsageError
from ..util.messages import listed

Settings = Mapping[str, object]  # A corpus's entry under `data`, with its `transforms`.

# These transforms take their settings from each corpus, under these keys.
PER_CORPUS = {
    "prefix": ("src_prefix", "tgt_prefix"),
    "suffix": ("src_suffix", "tgt_suffix"),
    "normalize": (
        *("src_lang", "tgt_lang", "penn", "norm_quote_commas", "norm_numbers"),
        *("pre_replace_unicode_punct", "post_remove_control_chars"),
    ),
}


class CorpusChoice:
    """Says which of a model's corpora a line is to be treated like."""

    def __init__(self, corpora: Mapping[str, Settings], chosen: str, option: str) -> None:
        """`chosen` is the user's choice, if any, and `option` is how they can give one."""
        self._option = option
        if chosen and chosen not in corpora:
            raise UsageError(f"{option}: the model has no corpus {chosen}, only {listed(corpora)}")
        names = [chosen] if chosen else [name for name in corpora if name != "valid"]
        first_of_each_kind = {repr(_changes(corpora[name])): name for name in reversed(names)}
        self._names = names
        self.candidates = {n: corpora[n] for n in names if n in first_of_each_kind.values()}

    def of_line(self, source: str, where: str) -> str:
        names = list(self.candidates)
        if len(names) > 1:
            names = [name for name in names if _is_tagged(source, self.candidates[name])]
        if len(names) != 1:
            raise UsageError(
                f"{where}: the model's corpora have different prefixes, suffixes or normalisation. "
                f"Say which one this text is like, with {self._option}: {listed(self._names)}"
            )
        return names[0]


def without_tags(line: str, side: str, settings: Settings) -> str:
    """The transforms then add each tag once, at its right place among the others."""
    prefix, suffix = _tags(side, settings)
    if prefix:
        line = line.removeprefix(f"{prefix} ")
    return line.removesuffix(f" {suffix}") if suffix else line


def _is_tagged(source: str, settings: Settings) -> bool:
    prefix, suffix = _tags("src", settings)
    has_prefix = not prefix or source.startswith(f"{prefix} ")
    has_suffix = not suffix or source.endswith(f" {suffix}")
    return bool(prefix or suffix) and has_prefix and has_suffix


def _tags(side: str, settings: Settings) -> tuple[str, str]:
    changes = _changes(settings)
    prefix, suffix = (str(changes.get(f"{side}_{end}") or "") for end in ("prefix", "suffix"))
    return prefix.strip(), suffix.strip()


def _changes(settings: Settings) -> dict[str, object]:
    used = [name for name in cast(list[str], settings["transforms"]) if name in PER_CORPUS]
    return {key: settings.get(key) for name in used for key in PER_CORPUS[name]}
