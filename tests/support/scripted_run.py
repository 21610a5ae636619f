"""A run whose losses and gradients a test dictates."""

import itertools

import torch

from onmt_gradlog import watch


def scripted_run(folder, gradients, losses=None, lr=0.0, accuracy=None, **options):
    """The model is one weight, which gets each of `gradients` in turn."""
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr)
    with watch(model, optimizer, log_gradients=True, gradlog_dir=folder, **options) as watcher:
        for gradient, loss in zip(gradients, losses or itertools.repeat(1.0), strict=False):
            model.weight.grad = torch.full((1, 1), float(gradient))
            watcher.log_loss(loss)
            optimizer.step()
        if accuracy is not None:
            watcher.log_validation(accuracy=accuracy)
    return folder
