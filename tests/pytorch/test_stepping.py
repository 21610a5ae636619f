"""One step under `watch`: optimizers, closures, scalers, clipping and the guard."""

import copy

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from onmt_gradlog import GradlogError, NonFiniteGradient, open_run, watch
from tests.support import events, slow
from tests.support.plant import needs_cpu_scaler

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def options(tmp_path):
    switches = {"log_gradients": True, "log_updates": True, "gradlog_tensor_every": 1}
    return {"gradlog_dir": tmp_path / "run", **switches}


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))


def backward(model, factor=1.0):
    model.zero_grad()
    loss = (model(X) - X[:, :1]).square().mean() * factor
    loss.backward()
    return loss


def same_weights(first, second):
    return all(map(torch.equal, first.parameters(), second.parameters()))


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("nesterov", [False, True])
def test_update_equals_the_textbook_recursion(model, options, nesterov, foreach):
    rates = {"0": 0.1, "2": 0.02}
    groups = [{"params": model[int(n)].parameters(), "lr": lr} for n, lr in rates.items()]
    optimizer = torch.optim.SGD(
        groups, 1, 0.9, weight_decay=0.01, nesterov=nesterov, foreach=foreach
    )
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    grads, losses = [], []
    with watch(model, optimizer, max_grad_norm=0.3, **options) as watcher:
        for _ in range(4):
            loss = backward(model)
            watcher.log_loss(loss)
            losses.append(loss.item())
            grads.append({name: p.grad.clone() for name, p in model.named_parameters()})
            optimizer.step()
            scheduler.step()

    run, momentum = open_run(options["gradlog_dir"]), {}
    for step, raw in enumerate(grads, 1):
        tensors = run.tensors(step)
        factor = min(1, 0.3 / torch.cat([g.flatten() for g in raw.values()]).norm())
        for name, grad in raw.items():
            assert torch.equal(tensors[f"grad/{name}"], grad)
            torch.testing.assert_close(tensors[f"applied_grad/{name}"], grad * factor)
            d_p = grad * factor + 0.01 * tensors[f"weight/{name}"]
            momentum[name] = 0.9 * momentum.get(name, 0) + d_p
            d_p = d_p + 0.9 * momentum[name] if nesterov else momentum[name]
            rate = rates[name[0]] * 0.5 ** (step - 1)
            torch.testing.assert_close(tensors[f"update/{name}"], -rate * d_p, atol=1e-7, rtol=1e-4)
    assert run.steps()["loss"].tolist() == pytest.approx(losses)
    assert run.steps()["learning_rate"].tolist() == [0.1, 0.05, 0.025, 0.0125]
    assert set(run.scalars(level="group")["name"]) == {"model", "0", "2"}
    assert len(events.read(run.path / "tensorboard").Scalars("update_ratio/0.weight")) == 4


def test_nothing_is_left_behind_even_after_an_error(model, options):
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(ZeroDivisionError), watch(model, optimizer, **options):
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)  # It wraps our step in turn.
        backward(model)
        optimizer.step()
        scheduler.step()
        raise ZeroDivisionError
    assert optimizer.step.__func__ is type(optimizer).step
    optimizer.step()
    assert len(open_run(options["gradlog_dir"]).steps()) == 1


@needs_cpu_scaler
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_watchers_that_share_a_scaler_close_in_any_order(tmp_path, order):
    scaler, edited = torch.amp.GradScaler("cpu", init_scale=2.0), []
    attributes = set(vars(scaler))
    models = [nn.Linear(4, 4), nn.Linear(4, 4)]
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
    watchers = [
        watch(
            models[number],
            optimizers[number],
            scaler,
            gradlog_dir=tmp_path / str(number),
            gradlog_edits=[{"use": lambda grads, context, number=number: edited.append(number)}],
        )
        for number in (0, 1)
    ]

    def edits_of_one_step():
        edited.clear()
        for model, optimizer in zip(models, optimizers, strict=True):
            scaler.scale(model(X).mean()).backward()
            scaler.step(optimizer)
        scaler.update()
        return edited

    assert edits_of_one_step() == [0, 1]
    assert set(vars(copy.deepcopy(scaler))) == attributes
    watchers[order[0]].close()
    assert edits_of_one_step() == [order[1]]
    watchers[order[1]].close()
    assert edits_of_one_step() == []
    assert set(vars(scaler)) == attributes


def test_lbfgs_is_unchanged_and_edits_see_every_evaluation(model, options):
    twin, firsts, edited, evaluations = copy.deepcopy(model), [], [], []
    plain = torch.optim.LBFGS(twin.parameters(), max_iter=4)
    for _ in range(3):
        firsts.append(backward(twin).item())
        first_grad = twin[0].weight.grad.clone()
        plain.step(lambda: evaluations.append(1) or backward(twin))

    def note(grads, context):
        edited.append(len(context.history["0.weight"]))

    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4)
    with watch(model, optimizer, **options, gradlog_edits=[{"use": note, "history": 5}]):
        returned = [optimizer.step(lambda: backward(model)).item() for _ in range(3)]
    run = open_run(options["gradlog_dir"])
    assert same_weights(model, twin)
    assert returned == firsts == pytest.approx(run.steps()["loss"].tolist())
    assert torch.equal(run.tensors(3)["grad/0.weight"], first_grad)
    assert len(evaluations) == 12
    assert edited == [0] * 4 + [1] * 4 + [2] * 4


@pytest.mark.parametrize("policy", ["skip", "stop"])
def test_a_later_evaluation_that_goes_bad_undoes_the_step(model, options, policy):
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4)
    factors = iter([1.0] * 6 + [float("nan")])
    with watch(model, optimizer, **options, gradlog_on_nonfinite=policy):
        optimizer.step(lambda: backward(model, next(factors)))
        before, iterations = copy.deepcopy(model), optimizer.state[model[0].weight]["n_iter"]
        if policy == "stop":
            with pytest.raises(NonFiniteGradient):
                optimizer.step(lambda: backward(model, next(factors)))
        else:
            optimizer.step(lambda: backward(model, next(factors)))
            assert optimizer.state[model[0].weight]["n_iter"] == iterations
    assert same_weights(model, before)
    assert open_run(options["gradlog_dir"]).steps()["skipped"].tolist() == [False, True]


@needs_cpu_scaler
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscales", [False, True])
def test_a_grad_scaler(model, options, fused, unscales):
    def loop(net, optimizer, scaler):
        for factor in (1.0, 1e38, 1.0):
            net.zero_grad()
            scaler.scale((net(X) - X[:, :1]).square().mean() * factor).backward()
            if unscales:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()

    twin = copy.deepcopy(model)
    backward(twin)
    true_gradient = twin[0].weight.grad.clone()
    loop(twin, torch.optim.Adam(twin.parameters(), fused=fused), torch.amp.GradScaler("cpu"))
    optimizer, scaler = (
        torch.optim.Adam(model.parameters(), fused=fused),
        torch.amp.GradScaler("cpu"),
    )
    with watch(model, optimizer, scaler, **options):
        loop(model, optimizer, scaler)
    run = open_run(options["gradlog_dir"])
    assert same_weights(model, twin)
    assert "step" not in vars(scaler)
    assert torch.equal(run.tensors(1)["grad/0.weight"], true_gradient)
    assert run.steps()["skipped"].tolist() == [False, True, False]
    assert run.steps()["loss_scale"].tolist() == [65536, 65536, 32768]
    assert run.findings() == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_precisions(model, options, dtype):
    model.to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    before = model[0].weight.detach().double().clone()
    with watch(model, optimizer, max_grad_norm=0.7, **options):
        model(X.to(dtype)).sum().backward()
        optimizer.step()
    run = open_run(options["gradlog_dir"])
    update = model[0].weight.detach().double() - before
    torch.testing.assert_close(run.tensors(1)["update/0.weight"].double(), update)
    slow.assert_statistics(slow.by_name(run.scalars("update"))["0.weight"], update)
    applied = slow.by_name(run.scalars("applied_grad"))["0.weight"]
    slow.assert_statistics(applied, model[0].weight.grad)


def test_stop_raises_before_the_weights_change(model, options):
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), copy.deepcopy(model)
    with pytest.raises(NonFiniteGradient, match="step 1"), watch(model, optimizer, **options):
        backward(model, float("inf"))
        optimizer.step()
    assert same_weights(model, before)


def test_with_no_switch_it_only_clips(model, tmp_path, caplog):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(model, optimizer, max_grad_norm=0.01, gradlog_dir=tmp_path / "run") as watcher:
        watcher.log_loss(backward(model))
        optimizer.step()
    assert torch.cat([p.grad.flatten() for p in model.parameters()]).norm() == pytest.approx(
        0.01, 1e-3
    )
    assert "gradlog is off" in caplog.text
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"gradlog_probe_src": "probes"}, "needs OpenNMT-py or Eole"),
        ({"log_gradient": True}, "the nearest is log_gradients"),
        ({"max_grad_norm": "big"}, "max_grad_norm: must be a number"),
    ],
)
def test_bad_options(model, options, given, message):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(GradlogError, match=message), watch(model, optimizer, **options, **given):
        pass


class HostCopies(TorchFunctionMode):
    NAMES = ("item", "tolist", "cpu", "__float__", "__int__", "__bool__", "__index__")
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in self.NAMES
        return function(*args, **(kwargs or {}))


def test_copies_to_the_host_do_not_grow_with_the_parameters(options):
    def copies(layers):
        torch.manual_seed(0)
        net = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)) for _ in range(layers))
        optimizer = torch.optim.SGD(net.parameters(), 0.01)
        keys = {"gradlog_tensor_every": 0, "gradlog_histogram_every": 1, "gradlog_cosines": True}
        edits = [{"use": "autoclip"}, {"use": "grokfast"}]
        with watch(net, optimizer, max_grad_norm=1, **options | keys, gradlog_edits=edits):
            for _ in range(2):
                net.zero_grad()
                sum((layer(X) * X).sum() for layer in net).backward()
                with HostCopies() as counter:
                    optimizer.step()
        return counter.count

    assert 0 < copies(30) == copies(90) < 30


def test_clipping_with_two_groups_is_torchs_bit_for_bit(options):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(12)))
    twin = copy.deepcopy(model)
    for one in (model, twin):
        groups = [
            {"params": [getattr(layer, name) for layer in one]} for name in ("bias", "weight")
        ]
        optimizer = torch.optim.SGD(groups, 0.1)
        watcher = one is model and watch(model, optimizer, max_grad_norm=0.01, **options)
        for _ in range(20):
            backward(one)
            if not watcher:
                nn.utils.clip_grad_norm_(twin.parameters(), 0.01)
            optimizer.step()
        if watcher:
            watcher.close()
    assert same_weights(model, twin)
