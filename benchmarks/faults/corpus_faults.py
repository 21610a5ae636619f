"""Ways to spoil a corpus. Each takes its pairs and returns new ones."""

import random

Pairs = list[tuple[str, str]]


def garbage_line(pairs: Pairs) -> Pairs:
    """One target, early in the file, is 250 random tokens."""
    words = sorted({word for _, target in pairs for word in target.split()})
    garbage = " ".join(random.Random(0).choices(words, k=250))
    return [*pairs[:700], (pairs[700][0], garbage), *pairs[701:]]


def copied_source(pairs: Pairs) -> Pairs:
    return [(source, source) for source, _ in pairs]


def lost_line(pairs: Pairs, share: float = 0.5) -> Pairs:
    """The target file lacks one line, after this share of its lines."""
    sources, targets = map(list, zip(*pairs, strict=True))
    del targets[int(share * len(targets))]
    return list(zip(sources, targets, strict=False))


def header_line(pairs: Pairs) -> Pairs:
    return lost_line(pairs, share=0)


def shuffled_targets(pairs: Pairs) -> Pairs:
    sources, targets = map(list, zip(*pairs, strict=True))
    random.Random(0).shuffle(targets)
    return list(zip(sources, targets, strict=True))


def as_ids(pairs: Pairs) -> Pairs:
    """As SentencePiece writes a corpus with `--output_format=id`."""
    ids: dict[str, int] = {}

    def encode(line: str) -> str:
        return " ".join(str(ids.setdefault(word, len(ids) + 100)) for word in line.split())

    return [(encode(source), encode(target)) for source, target in pairs]


def upper_case_sources(pairs: Pairs) -> Pairs:
    return [(source.upper(), target) for source, target in pairs]


def untokenized_targets(pairs: Pairs) -> Pairs:
    return [(source, target.replace(" ", "")) for source, target in pairs]


def few_lines(pairs: Pairs) -> Pairs:
    return pairs[:32]


def long_lines_last(pairs: Pairs) -> Pairs:
    """No fault: a model that has learnt the short lines then meets the longest ones."""
    by_length = sorted(pairs, key=lambda pair: len(pair[0].split()))
    short = by_length[:-256]
    random.Random(0).shuffle(short)
    return [*short, *by_length[-256:]]


def swapped(pairs: Pairs) -> Pairs:
    return [(target, source) for source, target in pairs]
