"""A made-up language pair that a tiny model learns in some dozens of steps."""

import random

LETTERS = "abcdefghijklmnop"
FAST = {"optim": "adam", "learning_rate": 0.02, "dropout": 0.0, "batch_size": 32, "param_init": 0.1}


def spelled_pairs(count, seed=0, longest=8):
    """The target is the source in capitals. As in a real language, each token hints at the next."""
    generator, pairs = random.Random(seed), []
    for _ in range(count):
        places = [generator.randrange(len(LETTERS))]
        for _ in range(generator.randint(1, longest - 1)):
            places.append((places[-1] + generator.randint(1, 4)) % len(LETTERS))
        source = " ".join(LETTERS[place] for place in places)
        pairs.append((source, source.upper()))
    return pairs


def use_spelled_pairs(project, pairs):
    project.write_corpus("train", pairs)
    project.write_corpus("probe", spelled_pairs(100, seed=99))
    for side, letters in (("src", LETTERS), ("tgt", LETTERS.upper())):
        project.write(f"vocab.{side}", "".join(f"{letter}\t9\n" for letter in letters))


def shuffled(pairs):
    sources, targets = map(list, zip(*pairs, strict=True))
    random.Random(0).shuffle(targets)
    return list(zip(sources, targets, strict=True))


def without_target(pairs, line):
    sources, targets = map(list, zip(*pairs, strict=True))
    del targets[line - 1]
    return list(zip(sources, targets, strict=False))
