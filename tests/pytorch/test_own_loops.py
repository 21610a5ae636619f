"""Loops that clip, scale or evaluate in their own way keep their weights, and get true numbers."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from onmt_gradlog import NonFiniteGradient, open_run, watch
from tests.support.plant import needs_cpu_scaler
from tests.support.small_loop import X


def norm_of(model):
    return torch.cat([p.grad.flatten() for p in model.parameters()]).norm().item()


def run_twice(loop, make_optimizer, options):
    """Checks that the weights are the same with and without us. Returns what `loop` yielded."""
    results = []
    for is_watched in (True, False):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
        optimizer = make_optimizer(model.parameters())
        with watch(model, optimizer, **options) if is_watched else nullcontext():
            yielded = list(loop(model, optimizer))
        results.append(model.state_dict())
    torch.testing.assert_close(*results, atol=0, rtol=0)
    return yielded, open_run(options["gradlog_dir"])


def column(run, kind):
    return run.scalars(kind, "model", "norm")["value"].tolist()


def plain_sgd(parameters):
    return torch.optim.SGD(parameters, 0.1)


def each_by_itself(parameters):
    for parameter in parameters:
        clip_grad_norm_(parameter, 0.1)


@pytest.mark.core
@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize(
    "clip",
    [
        lambda parameters: clip_grad_norm_(parameters, 0.1),
        lambda parameters: clip_grad_norm_(parameters, 1e9),
        lambda parameters: clip_grad_value_(parameters, 0.1),
        each_by_itself,
    ],
)
def test_grad_is_read_before_the_loops_own_clipping(options, clip, every):
    def loop(model, optimizer):
        for _ in range(4):
            optimizer.zero_grad()
            for half in X.chunk(2):
                (model(half) - half).square().sum().backward()
                before = norm_of(model)
                clip(model.parameters())  # Only the last call before the step counts.
            yield before, norm_of(model)
            optimizer.step()

    yielded, run = run_twice(loop, plain_sgd, options | {"gradlog_every": every})
    before, after = torch.tensor(yielded).T
    sampled = [0, 1, 2, 3] if every == 1 else [0, 1, 3]
    assert run.steps()["grad_norm"].tolist() == pytest.approx(before.tolist(), rel=1e-5)
    assert run.steps()["clip_factor"].tolist() == pytest.approx((after / before).tolist(), rel=1e-5)
    assert column(run, "grad") == pytest.approx(before[sampled].tolist(), rel=1e-5)
    assert column(run, "applied_grad") == pytest.approx(after[sampled].tolist(), rel=1e-5)


def test_the_parameter_that_went_bad_is_named_though_clipping_spread_its_nan(model, options):
    optimizer = plain_sgd(model.parameters())
    with watch(model, optimizer, **options), pytest.raises(NonFiniteGradient, match=r"2\.bias"):
        model(X).sum().backward()
        model[2].bias.grad[0] = torch.nan
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def test_a_loop_may_clip_an_infinity_away_or_drop_its_step(options):
    def loop(model, optimizer):
        for step in range(3):
            optimizer.zero_grad()
            model(X).sum().backward()
            model[2].bias.grad[0] = torch.inf if step < 2 else 1
            clip_grad_value_(model.parameters(), 0.1)
            if step != 1:
                yield optimizer.step()

    _, run = run_twice(loop, plain_sgd, options)
    assert run.steps()["skipped"].tolist() == [False, False]


class SharpnessAware(torch.optim.SGD):
    """Climbs along the gradient that it finds, and steps with the gradient up there."""

    @torch.no_grad()
    def step(self, closure):
        parameters = [p for p in self.param_groups[0]["params"] if p.grad is not None]
        before = [p.clone() for p in parameters]
        for parameter in parameters:
            parameter += 0.05 * parameter.grad
        self.zero_grad()
        torch.enable_grad()(closure)()
        for parameter, values in zip(parameters, before, strict=True):
            parameter.copy_(values)
        super().step()


class Perturbing(SharpnessAware):
    """Moves the weights before it asks for any gradient."""

    def step(self, closure):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = torch.randn_like(parameter)
        super().step(closure)


@pytest.mark.core
@pytest.mark.parametrize("kind", [SharpnessAware, Perturbing])
def test_an_optimizer_that_acts_before_it_calls_its_closure(options, kind):
    def loop(model, optimizer):
        def closure():
            (model(X) - X).square().mean().backward()

        for _ in range(4):
            optimizer.zero_grad()
            if kind is SharpnessAware:
                closure()
                first_norm = norm_of(model)
            before = nn.utils.parameters_to_vector(model.parameters())
            optimizer.step(closure)
            update = nn.utils.parameters_to_vector(model.parameters()) - before
            yield first_norm if kind is SharpnessAware else norm_of(model), update.norm().item()

    yielded, run = run_twice(loop, lambda parameters: kind(parameters, 0.1), options)
    norms, updates = zip(*yielded, strict=True)
    assert column(run, "grad") == pytest.approx(norms, rel=1e-5)
    assert column(run, "update") == pytest.approx(updates, rel=1e-5) and min(updates) > 0


@needs_cpu_scaler
@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("scale", [65536.0, 1000.0])
@pytest.mark.parametrize("fused", [True, False])
def test_a_scaler_that_was_not_passed_is_found(options, fused, scale, clips):
    def loop(model, optimizer):
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        for step in range(5):
            optimizer.zero_grad()
            scaler.scale((model(X) - X).square().mean()).backward()
            if step == 2:
                model[0].bias.grad[0] = torch.inf
            else:
                yield norm_of(model) / scaler.get_scale()
            if clips:
                scaler.unscale_(optimizer)
                clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()

    norms, run = run_twice(loop, lambda p: torch.optim.AdamW(p, 0.01, fused=fused), options)
    assert run.steps()["skipped"].tolist() == [False, False, True, False, False]
    assert column(run, "grad") == pytest.approx(norms, rel=1e-5)
    assert run.findings() == []


@needs_cpu_scaler
@pytest.mark.parametrize("scale", [1024.0, 1000.0])
def test_fp16_weights_with_a_fused_optimizer_and_a_scaler(options, scale):
    def loop(model, optimizer):
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        start = model[0].weight.clone()
        for step in range(5):
            optimizer.zero_grad()
            error = model[1:](model[0](X.half()).float()) - X
            # Without the scale, the first layer's gradients would be too small for fp16.
            scaler.scale(1e-6 * error.square().mean()).backward()
            if step == 2:
                model[0].bias.grad[0] = torch.inf
            else:
                yield norm_of(model) / scaler.get_scale()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == scale / 2
        assert (model[0].weight != start).float().mean() > 0.9

    def first_layer_in_fp16(parameters):
        parameters = list(parameters)
        for parameter in parameters[:2]:
            parameter.data = parameter.data.half()
        return torch.optim.Adam(parameters, 0.01, eps=1e-6, fused=True)

    norms, run = run_twice(loop, first_layer_in_fp16, options)
    assert run.steps()["skipped"].tolist() == [False, False, True, False, False]
    assert column(run, "grad") == pytest.approx(norms, rel=1e-5)


@needs_cpu_scaler
def test_our_clipping_reaches_scaled_fp16_gradients(model, options):
    model, scaler = model.half(), torch.amp.GradScaler("cpu", init_scale=1024.0)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, betas=(0.0, 0.9), eps=1e-3, fused=True)
    with watch(model, optimizer, scaler, max_grad_norm=0.01, **options):
        scaler.scale(model(X.half()).float().square().mean()).backward()
        scaler.step(optimizer)
    seen = torch.cat([state["exp_avg"].flatten() for state in optimizer.state.values()])
    assert seen.float().norm().item() == pytest.approx(0.01, rel=1e-2)
