"""Keys and flags that OpenNMT would pass over in silence. Values are never shown: configs
can hold secrets."""

import re
from argparse import ArgumentParser
from collections.abc import Mapping, Sequence

from ..options import TABLE, is_meant_for_us, misplaced_options, nested_keys, unknown_option
from ..util.messages import listed, nearest
from . import release
from .installed import GENERATION

CORPUS_KEYS = (
    "path_src",
    "path_tgt",
    "path_txt",
    "path_align",
    "src_feats",
    "transforms",
    "weight",
)
_PER_CORPUS_GROUPS = tuple(
    f"Transform/{name}" for name in ("Clean", "Normalize", "Prefix", "Suffix")
)


class KeyCheck:
    """Checks each key. Its `problems` stop the launch, and its `warnings` do not."""

    def __init__(self, training: ArgumentParser, vocabulary: ArgumentParser) -> None:
        """Takes the parsers of `onmt_train` and `onmt_build_vocab`, which share a config."""
        self._actions = {
            flag.lstrip("-"): action
            for action in training._actions
            for flag in action.option_strings
            if flag.lstrip("-") not in TABLE
        }
        self._for_vocabulary = {
            f.lstrip("-") for a in vocabulary._actions for f in a.option_strings
        }
        self._for_corpus = set(CORPUS_KEYS).union(
            action.dest
            for group in training._action_groups
            if group.title in _PER_CORPUS_GROUPS
            for action in group._group_actions
        )
        self.problems: list[str] = []
        self.warnings: list[str] = []

    def is_read(self, key: str) -> bool:
        """Checks a top-level key or a flag, and returns whether the parser should see it."""
        if key in self._actions or key in TABLE:
            return True
        if key in self._for_vocabulary:
            return False
        if is_meant_for_us(key):
            self.problems.append(unknown_option(key))
            return False
        if completions := [name for name in self._actions if name.startswith(key)]:
            if len(completions) == 1:
                self.warnings.append(f"OpenNMT reads {key} as {completions[0]}")
                return True
            self.problems.append(f"{key} is ambiguous to OpenNMT: {listed(completions)}")
            return False
        hint = ""
        if key in GENERATION.renamed_keys:
            hint = f"; it reads {GENERATION.renamed_keys[key]} instead"
        elif close := nearest(key, self._actions, cutoff=0.8):
            hint = f"; the nearest option is {close}"
        self.warnings.append(f"OpenNMT-py {release.NAME} ignores {key}{hint}")
        return False

    def check_flags(self, argv: Sequence[str]) -> None:
        for word, following in zip(argv, [*argv[1:], ""], strict=False):
            if match := re.match(r"--?([A-Za-z][\w-]*)(=|$)", word):
                self.is_read(match[1])
                is_switch = match[1] in self._actions and self._actions[match[1]].nargs == 0
                if is_switch and following.lower() in ("false", "no", "off", "0"):
                    self.warnings.append(f"{word} takes no value, so OpenNMT turns it on")

    def check_nested(self, config: Mapping[object, object]) -> None:
        self.problems += misplaced_options(config)
        for path in nested_keys(config):
            key, parent = path[-1], ".".join(path[:-1])
            is_theirs = not is_meant_for_us(key)
            if len(path) == 3 and path[0] == "data" and key not in self._for_corpus and is_theirs:
                hint = "; it belongs at the top level" if key in self._actions else ""
                self.warnings.append(f"OpenNMT ignores {key} under {parent}{hint}")
