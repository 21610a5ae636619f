"""The rules on the loss, the labels and the loop: each fault beside its nearest healthy twin."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from onmt_gradlog import open_run, watch

X = torch.randn(640, 6, generator=torch.Generator().manual_seed(0))
Y = X[:, :4].argmax(1)
PAD, END = 0, 1


def findings(folder, model, loss_of, steps=12, update=None, after=None):
    """Each as its rule, with a question mark after a note. No call tells `watch` of the batch."""
    optimizer = torch.optim.Adam(model.parameters())
    with watch(model, optimizer, gradlog_dir=folder, log_gradients=True) as watcher:
        for step in range(steps):
            if update:
                update(optimizer, loss_of, step)
            else:
                optimizer.zero_grad()
                loss_of(step).backward()
                optimizer.step()
        if after:
            after(watcher)
    return [f.rule + "?" * (not f.is_problem) for f in open_run(folder).findings()]


def rows(step):
    return slice(step * 32 % 640, step * 32 % 640 + 32)


def mlp(outputs, *middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), *middle, nn.Tanh(), nn.Linear(16, outputs))


def of_policy(logits, actions):
    return -torch.distributions.Categorical(logits=logits).log_prob(actions).mean()


def binary(logits, classes):
    return functional.binary_cross_entropy_with_logits(logits[:, 0], (classes > 1).float())


@pytest.mark.parametrize(
    ("last", "criterion", "is_fault"),
    [
        (nn.Softmax(1), functional.cross_entropy, True),
        (nn.Softmax(1), functional.nll_loss, True),
        (nn.Softmax(1), of_policy, True),
        (nn.Sigmoid(), binary, True),
        (nn.LogSoftmax(1), functional.cross_entropy, False),
        (nn.Softmax(1), lambda odds, y: functional.nll_loss(odds.log(), y), False),
        (nn.Identity(), binary, False),
    ],
)
def test_double_softmax(tmp_path, last, criterion, is_fault):
    model = mlp(4).append(last)
    found = findings(tmp_path, model, lambda step: criterion(model(X[rows(step)]), Y[rows(step)]))
    assert found == ["double_softmax"] * is_fault


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(
    "criterion",
    [
        functional.mse_loss,
        functional.l1_loss,
        functional.smooth_l1_loss,
        lambda output, target: (target - output).pow(2).mean(),
        lambda log_probs, rewards: -(log_probs * rewards).mean(),
    ],
)
@pytest.mark.parametrize("shape", [(32,), (32, 1)])
def test_loss_broadcast(tmp_path, criterion, shape):
    model = mlp(1)
    found = findings(
        tmp_path, model, lambda n: criterion(model(X[rows(n)]), X[rows(n), 0].view(shape)), 3
    )
    assert found == ["loss_broadcast"] * (shape == (32,))


def test_a_ranking_loss_compares_all_pairs_on_purpose(tmp_path):
    model = mlp(1)

    def ranking(step):
        scores, truth = model(X[rows(step)]), X[rows(step), :1]
        return ((scores - scores.T) - (truth - truth.T)).pow(2).mean()

    assert findings(tmp_path, model, ranking, 3) == []


class Tokens(nn.Module):
    def __init__(self, is_causal):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.head, self.is_causal = nn.Embedding(30, 8), nn.Linear(8, 30), is_causal
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True)

    def forward(self, ids, padding=None):
        future = torch.ones(ids.shape[1], ids.shape[1]).triu(1).bool() if self.is_causal else None
        return self.head(self.layer(self.words(ids), future, padding))


def lines(end=END):
    ids, lengths = torch.randint(3, 30, (16, 14)), torch.randint(3, 12, (16, 1))
    return ids.where(torch.arange(14) < lengths, end).where(torch.arange(14) <= lengths, PAD)


@pytest.mark.parametrize(("named_end", "expected"), [(END, []), (29, ["end_token_missing"])])
def test_most_lines_may_end_alike_and_yet_lack_the_end_token(tmp_path, named_end, expected):
    def loss_of(step):
        ids = lines().clamp(max=28)
        ids[:4][ids[:4] == END] = 5  # As with sentences, of which most end in a full stop.
        logits = model(ids[:, :12]).transpose(1, 2)
        return functional.cross_entropy(logits, ids[:, 1:13], ignore_index=PAD)

    torch.manual_seed(0)
    model = Tokens(is_causal=True)
    model.config = SimpleNamespace(eos_token_id=named_end)
    assert findings(tmp_path, model, loss_of) == expected


def next_tokens(model, shift=1, end=END, ignored=PAD, masks_later=False):
    ids = lines(end)
    labels = ids[:, shift : shift + 12]
    logits = model(ids[:, :12]).transpose(1, 2)
    if masks_later:
        return (functional.cross_entropy(logits, labels, reduction="none") * (labels != PAD)).mean()
    return functional.cross_entropy(logits, labels, ignore_index=ignored)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, []),
        ({"masks_later": True}, []),
        ({"shift": 0}, ["labels_shifted"]),
        ({"shift": 2}, ["labels_shifted"]),
        ({"end": PAD}, ["end_token_missing"]),
        ({"ignored": -100}, ["padding_in_loss"]),
    ],
    ids=str,
)
def test_the_labels_of_a_language_model(tmp_path, keys, expected):
    model = Tokens(is_causal=True)
    assert findings(tmp_path, model, lambda _: next_tokens(model, **keys), 6) == expected


def test_a_masked_model_predicts_in_place_on_purpose(tmp_path):
    model = Tokens(is_causal=False)

    def loss(_):
        ids = lines()
        hidden = ids.masked_fill((torch.rand(ids.shape) < 0.15) & (ids > END), 2)
        return functional.cross_entropy(
            model(hidden, ids == PAD).transpose(1, 2), ids, ignore_index=PAD
        )

    assert findings(tmp_path, model, loss, 6) == []


@pytest.mark.parametrize("has_mask", [False, True])
def test_padding_attended(tmp_path, has_mask):
    model = Tokens(is_causal=False)

    def loss(_):
        ids = lines()
        return functional.cross_entropy(
            model(ids, ids == PAD if has_mask else None)[:, 0], ids[:, 1]
        )

    assert findings(tmp_path, model, loss, 4) == ["padding_attended"] * (not has_mask)


def test_a_start_token_in_every_row_is_no_padding(tmp_path):
    model = Tokens(is_causal=False)

    def loss(_):
        ids = torch.stack([torch.randperm(12)[:8] + 2 for _ in range(16)])
        ids[:, 0] = END
        return functional.cross_entropy(model(ids, None)[:, 0], ids[:, 1])

    assert findings(tmp_path, model, loss, 4) == []


def cleared_too_late(optimizer, loss_of, step, set_to_none=True):
    loss_of(step).backward()
    optimizer.zero_grad(set_to_none)
    optimizer.step()


def cleared_in_between(optimizer, loss_of, step, later_batch=1):
    for batch in (2 * step, 2 * step + later_batch):
        optimizer.zero_grad()
        loss_of(batch).backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("update", "is_fault"),
    [
        (cleared_too_late, True),
        (lambda *given: cleared_too_late(*given, set_to_none=False), True),
        (cleared_in_between, True),
        (lambda *given: cleared_in_between(*given, later_batch=0), False),  # As SAM does.
    ],
)
def test_gradients_discarded(tmp_path, update, is_fault):
    model = mlp(4)
    found = findings(
        tmp_path,
        model,
        lambda n: functional.cross_entropy(model(X[rows(n)]), Y[rows(n)]),
        5,
        update,
    )
    assert found[:1] == ["gradients_discarded"] * is_fault
    assert ("cleared" in open_run(tmp_path).verdict()) == is_fault


class Functional(nn.Module):
    def forward(self, x):
        return functional.dropout(x, 0.2)


@pytest.mark.parametrize(
    ("dropout", "mode", "expected"),
    [
        (nn.Dropout(), nn.Module.eval, []),
        (nn.Dropout(), nn.Module.train, ["dropout_in_validation"]),
        (Functional(), nn.Module.eval, ["dropout_in_validation"]),
        (nn.Dropout(), lambda model: model.eval()[1].train(), ["dropout_in_validation?"]),
        (nn.Identity(), nn.Module.train, []),
    ],
)
@pytest.mark.parametrize("tells_scores", [False, True])
def test_dropout_in_validation(tmp_path, dropout, mode, expected, tells_scores):
    model = mlp(4, dropout).train()

    def validate(watcher):
        mode(model)
        with torch.no_grad():
            accuracy = (model(X).argmax(1) == Y).float().mean()
        if tells_scores:
            watcher.log_validation(accuracy=accuracy)

    loss = lambda n: functional.cross_entropy(model(X[rows(n)]), Y[rows(n)])  # noqa: E731
    assert findings(tmp_path, model, loss, 4, after=validate) == expected


@pytest.mark.parametrize(
    ("batch_size", "shuffle", "expected"),
    [(32, False, ["batch_repeated"]), (32, True, []), (640, False, [])],
)
def test_a_loader_that_is_begun_anew_at_each_step(tmp_path, batch_size, shuffle, expected):
    model, loader = mlp(4), DataLoader(TensorDataset(X, Y), batch_size, shuffle)

    def loss(_):
        x, y = next(iter(loader))
        return functional.cross_entropy(model(x), y)

    assert findings(tmp_path, model, loss) == expected


def test_overfitting_one_batch_is_at_most_a_note(tmp_path):
    model, x = mlp(4), X[:32]
    assert (
        findings(tmp_path / "a", model, lambda _: functional.cross_entropy(model(x), Y[:32])) == []
    )
    found = findings(
        tmp_path / "b", model, lambda _: functional.cross_entropy(model(x + 0), Y[:32])
    )
    assert found == ["batch_repeated?"]


@pytest.mark.parametrize(
    ("scale", "middle", "is_fault"),
    [(1000, nn.Identity(), True), (1, nn.Identity(), False), (1000, nn.BatchNorm1d(16), False)],
)
def test_inputs_unscaled(tmp_path, scale, middle, is_fault):
    model = mlp(4, middle)
    found = findings(
        tmp_path,
        model,
        lambda n: functional.cross_entropy(model(X[rows(n)] * scale), Y[rows(n)]),
        3,
    )
    assert found == ["inputs_unscaled"] * is_fault


@pytest.mark.parametrize(
    ("labels", "is_fault"),
    [(Y.sort().values, True), (Y * 0, True), (Y, False), ((X[:, 0] > 2).long(), False)],
    ids=["sorted", "one class", "mixed", "imbalanced"],
)
def test_not_shuffled(tmp_path, labels, is_fault):
    model = mlp(4)
    found = findings(
        tmp_path, model, lambda n: functional.cross_entropy(model(X[rows(n)]), labels[rows(n)]), 20
    )
    assert found == ["not_shuffled"] * is_fault


def test_a_choice_among_positions_may_have_logits_on_the_padding(tmp_path):
    torch.manual_seed(0)
    words, head = nn.Embedding(30, 8), nn.Linear(8, 1, bias=False)
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)

    def loss_of(step):
        ids = torch.randint(2, 30, (8, 12)) * (torch.arange(12) < torch.arange(4, 12)[:, None])
        logits = head(layer(words(ids), src_key_padding_mask=ids == PAD))[..., 0]
        return functional.cross_entropy(logits, ids.argmax(1))

    found = findings(tmp_path, nn.ModuleList([words, layer, head]), loss_of)
    assert [rule for rule in found if not rule.endswith("?")] == []


def test_wrecked_weights_make_no_sample_a_bad_one(tmp_path):
    model = mlp(4)
    model[-1].register_forward_hook(lambda *call: call[2] * (300 if step == 14 else 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(model, optimizer, gradlog_dir=tmp_path, log_gradients=True) as watcher:
        for step in range(20):
            watcher.log_batch(ids=range(640)[rows(step)])
            logits = model(X[rows(step)])
            optimizer.zero_grad()
            functional.cross_entropy(logits, Y[rows(step)]).backward()
            optimizer.step()
    run = open_run(tmp_path)
    assert run.lines(15)["loss"].max() > 40
    assert "bad_lines" not in [finding.rule for finding in run.findings()]


def test_a_few_wild_batches_do_not_hide_that_a_model_has_learnt(tmp_path):
    model = mlp(4)
    model[-1].register_forward_hook(lambda *call: call[2] * (1 if step % 50 else -100))
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    with watch(model, optimizer, max_grad_norm=1, gradlog_dir=tmp_path, log_updates=True) as w:
        for step in range(1, 201):
            w.log_batch(ids=range(640)[rows(step)])
            logits = model(X[rows(step)])
            optimizer.zero_grad()
            (loss := functional.cross_entropy(logits, Y[rows(step)])).backward()
            w.log_loss(loss)
            optimizer.step()
    assert open_run(tmp_path).checks().set_index("rule")["outcome"]["not_learning"] == "passed"
