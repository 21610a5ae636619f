"""From lines of text to tokenised examples, as the model's training data was tokenised."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

from ..errors import UsageError
from ..util.messages import nearest
from ..util.text import MAX_LINE, read_lines
from .adapter_protocol import Adapter, Example
from .corpus_tags import PER_CORPUS, CorpusChoice, Settings, without_tags

MAX_TOKENS = 1024
MAX_TOKEN_LENGTH = 1000

# Of the transforms that can split words, the marks that each leaves on the pieces.
PIECE_MARKERS = {"sentencepiece": ("▁",), "bpe": ("@@",), "onmt_tokenize": ("￭", "▁")}

T = TypeVar("T")


class TooLong(UsageError):
    """A line is past a limit."""


class InPieces(UsageError):
    """A line would be split a second time."""


class Flags(NamedTuple):
    """How the user says that a text is already in pieces, and which corpus it is like."""

    tokenized: str
    corpus: str


OF_COMMANDS = Flags("-tokenized", "-corpus")
OF_PYTHON = Flags("tokenized=True", "corpus")


class Pair(NamedTuple):
    """One line of a corpus, with its number from 1."""

    line: int
    source: str
    target: str | None


@dataclass(frozen=True)
class Text:
    """Lines that can be gone through more than once."""

    name: str  # For messages.
    given: Sequence[str] | None = None  # Else `name` is a file.

    @classmethod
    def of_file(cls, path: str) -> "Text":
        if Path(path).exists() and not Path(path).is_file():
            raise UsageError(f"{path} must be a file, since it is checked before it is used")
        return cls(path)

    @classmethod
    def of_argument(cls, name: str, lines: Iterable[str | Iterable[str]]) -> "Text":
        """Each line is a string, or a list of tokens."""
        try:
            if isinstance(lines, str | bytes):
                raise TypeError
            return cls(name, [line if isinstance(line, str) else " ".join(line) for line in lines])
        except TypeError:
            raise UsageError(
                f"{name} takes lists of lines, not one string or a path; each line is a string "
                "or a list of tokens"
            ) from None

    def __iter__(self) -> Iterator[str]:
        return read_lines(self.name) if self.given is None else iter(self.given)


class Corpus(NamedTuple):
    """A source text, and its translations if there are any."""

    src: Text
    tgt: Text | None
    name: str = ""
    # Its entry under `data` in a config, with `transforms` filled in. Without one, the text is
    # treated like the model's own corpora, or like the one of them that `like` names.
    settings: Settings | None = None
    like: str = ""

    @property
    def files(self) -> str:
        """Such as "train.en and train.de"."""
        return " and ".join(text.name for text in (self.src, self.tgt) if text)

    def pairs(self) -> Iterator[Pair]:
        if self.tgt is None:
            yield from (Pair(number, line, None) for number, line in enumerate(self.src, 1))
            return
        both = zip_longest(self.src, self.tgt)
        for number, (source, target) in enumerate(both, 1):
            if source is None or target is None:
                surplus = chain([(source, target)], both)
                has_text = Counter(bool((a or b or "").strip()) for a, b in surplus)
                if not has_text[True]:  # Blank lines at a file's end shift no pair.
                    return
                short, long = (self.src, self.tgt) if source is None else (self.tgt, self.src)
                raise UsageError(
                    f"{short.name} has {number - 1} lines and {long.name} has "
                    f"{number - 1 + has_text.total()}; they must have one line per sentence pair"
                )
            yield Pair(number, source, target)


class Tokenizer:
    """Checks the lines of one corpus, and splits them into the model's tokens."""

    def __init__(
        self, adapter: Adapter, corpus: Corpus, tokenized: bool = False, flags: Flags = OF_COMMANDS
    ) -> None:
        self.corpus = corpus if adapter.reads_targets else corpus._replace(tgt=None)
        # Batches need a target, so a line without one borrows a word that is never decoded.
        self._no_target = None if adapter.is_language_model else "."
        self._flag = flag = flags.tokenized
        given = {"transforms": []} if tokenized else corpus.settings
        self._may_be_tagged = given is None
        if given is None:
            self._choice = CorpusChoice(adapter.corpora, corpus.like, flags.corpus)
        else:
            self._choice = CorpusChoice({"given": given}, "", flags.corpus)
        candidates = self._choice.candidates
        first = cast(list[str], next(iter(candidates.values()))["transforms"])
        try:
            self._splitters = {name: adapter.splitter(one) for name, one in candidates.items()}
            self._splitter = next(iter(self._splitters.values()))
            if not PER_CORPUS.keys().isdisjoint(first):  # Pieces are joined without these.
                others = [name for name in first if name not in PER_CORPUS]
                self._splitter = adapter.splitter({"transforms": others})
        except UsageError:
            raise
        except Exception as error:  # Each transform has a library, and errors, of its own.
            cure = f". Or give text that is already in pieces, with {flag}" if flag else ""
            raise UsageError(
                f"cannot set up the model's tokenisation: {error}. The checkpoint must have been "
                "trained with these transforms, and its subword files must be where its config "
                f"named them, seen from this folder{cure}"
            ) from error
        # A training corpus is split as training split it, whatever it holds.
        markers = self._splitter.markers if corpus.settings is None else ()
        words = (*adapter.vocabulary.src, *adapter.vocabulary.tgt) if markers else ()
        self._pieces = {
            word for word in words if word.startswith(markers) or word.endswith(markers)
        }
        self._pieces.discard("@@")  # Alone, that is a word.

    def examples(self) -> Iterator[Example]:
        return map(self.example, self.corpus.pairs())

    def example(self, pair: Pair) -> Example:
        src, tgt = self.corpus.src, self.corpus.tgt or self.corpus.src
        source = self._checked(src, pair.line, pair.source)
        target = (
            self._no_target if pair.target is None else self._checked(tgt, pair.line, pair.target)
        )
        if not source or target == "":
            return Example(pair.line, [], [])
        name = self._choice.of_line(source, f"{src.name}, line {pair.line}")
        if self._may_be_tagged:
            source = without_tags(source, "src", self._choice.candidates[name])
            target = target and without_tags(target, "tgt", self._choice.candidates[name])
        try:
            example = self._splitters[name].split(pair.line, source, target)
        except ValueError as error:
            raise UsageError(f"{src.name}, line {pair.line}: {error}") from error
        for text, tokens in ((src, example.src), (tgt, example.tgt)):
            if len(tokens) > MAX_TOKENS:
                raise TooLong(
                    f"{text.name}, line {pair.line}: {len(tokens):,} tokens, past the limit of "
                    f"{MAX_TOKENS:,}; give one sentence per line"
                )
            if max(map(len, tokens), default=0) > MAX_TOKEN_LENGTH:
                raise TooLong(
                    f"{text.name}, line {pair.line}: a token is past the limit of "
                    f"{MAX_TOKEN_LENGTH:,} characters"
                )
        return example if example.src and example.tgt else Example(pair.line, [], [])

    def join(self, tokens: Sequence[str]) -> str:
        """A translation as text, with its pieces joined into words."""
        return self._splitter.join(tokens)

    def _checked(self, text: Text, number: int, line: str) -> str:
        where = f"{text.name}, line {number}"
        if len(line) > MAX_LINE:
            raise TooLong(
                f"{where}: past the limit of {MAX_LINE:,} characters; give one sentence per line"
            )
        if number == 1 and "\0" in line:  # UTF-16 with no mark. Further on, it is only garbage.
            raise UsageError(f"{where}: a NUL character, which text has not; save it as UTF-8")
        if self._pieces and (piece := next(filter(self._pieces.__contains__, line.split()), None)):
            raise InPieces(
                f"{where}: {piece} is one of the model's own pieces, and would be split again; "
                f"for text that is already in pieces, give {self._flag}"
            )
        return line.lstrip("\ufeff").strip()


def steady_transforms(
    used: Sequence[str], available: Collection[str], also: Sequence[str]
) -> list[str]:
    """Those transforms that give the same result every time. The rest filter or add noise."""
    for name in used:
        if name not in available:
            raise UsageError(unknown_transform(name, available))
    return [name for name in used if name in (*PIECE_MARKERS, *PER_CORPUS, *also)]


def unknown_transform(name: str, available: Collection[str]) -> str:
    return f"there is no transform {name}; the nearest is {nearest(name, available)}"


def windows(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while window := list(islice(remaining, size)):
        yield window
