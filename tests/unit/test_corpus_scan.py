"""The fast pass over a corpus, against a slow reading of the same files."""

import random

import pytest

from onmt_gradlog.nmt import corpus_scan


@pytest.mark.parametrize("seed", range(20))
def test_the_pass_agrees_with_reading_every_line(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(corpus_scan, "_BLOCK", 300)
    generator, sides, paths = random.Random(seed), [], []
    count = generator.randint(1, 700)
    for name in "ab":
        lengths = [generator.randint(1, 60) for _ in range(count + generator.choice([0, 0, 90]))]
        sides.append([(generator.choice("xyž") * length).encode() for length in lengths])
        end = generator.choice([b"\n", b"\r\n"])
        (tmp_path / name).write_bytes(end.join(sides[-1]) + generator.choice([b"", end]))
        paths.append(str(tmp_path / name))
    pairs = list(zip(*sides, strict=False))
    wanted = {*generator.choices(pairs, k=5), (b"not", b"there")}

    scan = corpus_scan.scan_corpus(paths, 50, wanted)

    assert [file.lines for file in scan.files] == list(map(len, sides))
    assert scan.pairs == len(pairs) and scan.is_whole
    assert scan.found == wanted & set(pairs)
    assert all(pairs[number - 1] == pair for number, pair in [*scan.sample, *scan.longest])
    assert max(map(len, scan.longest[0][1])) == max(len(side) for pair in pairs for side in pair)
    assert scan.sample[-1][0] > 0.8 * len(pairs) - 1
    assert all(times == pairs.count(pair) for pair, times in scan.repeats.items())
