"""Ways to reach into a training process before it starts, to watch it or to break it."""

import onmt.train_single
import pytest
import torch
from onmt.utils.optimizers import Optimizer

needs_cpu_scaler = pytest.mark.skipif(
    not hasattr(torch.amp, "GradScaler"), reason="a GradScaler on the CPU needs torch 2.3"
)


def on_trainer(*changes):
    """A `prepare` function that calls each `change(trainer)` on the trainer that OpenNMT builds."""

    def prepare():
        build = onmt.train_single.build_trainer

        def build_trainer(*args, **kwargs):
            trainer = build(*args, **kwargs)
            for change in changes:
                change(trainer)
            return trainer

        onmt.train_single.build_trainer = build_trainer

    return prepare


def on_model(change):
    """The same for the model, before the optimizer is built."""

    def prepare():
        build = onmt.train_single.build_model

        def build_model(*args, **kwargs):
            model = build(*args, **kwargs)
            change(model)
            return model

        onmt.train_single.build_model = build_model

    return prepare


def gradient_hook(name, steps, spoil):
    def change(trainer):
        dict(trainer.model.named_parameters())[name].register_hook(
            lambda grad: spoil(grad.clone()) if trainer.optim.training_step in steps else grad
        )

    return change


def one_nan(tensor):
    tensor.view(-1)[0] = float("nan")
    return tensor


def loss_scaler(scale):
    def change(trainer):
        trainer.optim._fp16 = "amp"
        trainer.optim._scaler = torch.amp.GradScaler("cpu", init_scale=scale)

    return change


def spy(path):
    """Saves every step's four kinds as plain torch sees them, by step and "<kind>/<name>"."""

    def change(trainer):
        seen, named, optim = {}, dict(trainer.model.named_parameters()), trainer.optim

        def grads(kind, params):
            held = {id(p) for p in params}
            return {
                f"{kind}/{name}": p.grad.to_dense().clone()
                for name, p in named.items()
                if p.grad is not None and id(p) in held
            }

        def before_inner_step(inner, args, kwargs):
            params = [p for group in inner.param_groups for p in group["params"]]
            seen[optim.training_step] |= grads("applied_grad", params)

        def step():
            now = seen[optim.training_step] = grads("grad", named.values())
            now |= {f"weight/{name}": p.detach().clone() for name, p in named.items()}
            Optimizer.step(optim)
            now |= {f"update/{n}": p.detach() - now[f"weight/{n}"] for n, p in named.items()}
            now["lr"] = torch.tensor(optim._optimizer.param_groups[0]["lr"], dtype=torch.float64)
            torch.save(seen, path)

        for inner in getattr(optim._optimizer, "optimizers", [optim._optimizer]):
            inner.register_step_pre_hook(before_inner_step)
        optim.step = step

    return change
