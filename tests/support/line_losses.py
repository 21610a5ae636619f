"""Each line's loss, worked out token by token from the scores of a stock run's real pass."""

import json
import math
from collections import defaultdict

import pytest

PADDING = 1


def capture(path, is_time_first=False):
    """A change to the trainer. By step, it saves the gold ids and their losses for each row."""

    def change(trainer):
        found, sizes = defaultdict(list), []

        def note_rows(model, args):
            sizes.append(args[1].shape[1 if is_time_first else 0])

        def note_losses(criterion, args):
            if not trainer.model.training:
                return
            rows = [[] for _ in range(sizes[-1])]
            tokens = list(zip(*(part.tolist() for part in args), strict=True))
            for place, token in enumerate(tokens):
                row = place % len(rows) if is_time_first else place // (len(tokens) // len(rows))
                if token[-1] != PADDING:
                    rows[row].append((token[-1], _loss(criterion, *token)))
            found[trainer.optim.training_step] += rows
            path.write_text(json.dumps(found))

        trainer.model.register_forward_pre_hook(note_rows)
        trainer.train_loss.criterion.register_forward_pre_hook(note_losses)

    return change


def _loss(criterion, scores, *ids):
    if len(ids) == 1:
        return math.log(sum(map(math.exp, scores))) - scores[ids[0]]
    copied, gold = ids  # Copy attention's scores are probabilities. 0 is no word of the source.
    return -math.log(scores[gold] + (scores[criterion.vocab_size + copied] if copied else 0))


def assert_lines(project, path, words, tolerance=1e-5):
    expected, lines = json.loads(path.read_text()), project.run().lines()
    assert list(lines) == ["step", "corpus", "line", "tokens", "loss"]
    assert lines["step"].unique().tolist() == list(map(int, expected))
    for step, rows in expected.items():
        for found, row in zip(project.run().lines(int(step)).itertuples(), rows, strict=True):
            assert found.tokens == len(row)
            text = " ".join(words[gold] for gold, _ in row)
            assert text in project.pairs[found.line - 1][1] + " </s>"
            if row:
                mean = sum(loss for _, loss in row) / len(row)
                assert found.loss == pytest.approx(mean, abs=tolerance)
