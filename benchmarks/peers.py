"""The usual ways to log gradients. Each wraps any number of training steps."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from onmt_gradlog.util.shadow import shadow

# Before wandb is imported: nothing may leave the machine.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")


class Peer:
    def __init__(self, trainer: Any, folder: str) -> None:
        self.model, self._optim = trainer.model, trainer.optim

    @contextmanager
    def attached(self) -> Iterator[None]:
        plain = self._optim.step

        def step() -> None:
            self.log(self._optim.training_step)
            plain()

        with shadow(self._optim, step=step):
            yield

    def log(self, step: int) -> None:
        """Called just before each optimizer step."""

    def close(self) -> None:
        """Waits until everything is written."""


class TensorboardX(Peer):
    """A norm and `add_histogram` per parameter."""

    def __init__(self, trainer: Any, folder: str) -> None:
        from tensorboardX import SummaryWriter

        super().__init__(trainer, folder)
        self._writer = SummaryWriter(folder)

    def log(self, step: int) -> None:
        for name, parameter in self.model.named_parameters():
            if parameter.grad is not None:
                self._writer.add_scalar(f"norm/{name}", parameter.grad.norm().item(), step)
                self._writer.add_histogram(f"grad/{name}", parameter.grad, step)

    def close(self) -> None:
        self._writer.close()


class Wandb(Peer):
    """`wandb.watch` on the gradients, at every step."""

    def __init__(self, trainer: Any, folder: str) -> None:
        import wandb

        super().__init__(trainer, folder)
        # Its system monitor is not part of watching, and would look for cloud hardware.
        quiet = wandb.Settings(x_disable_stats=True, x_disable_meta=True, console="off")
        self.run = wandb.init(dir=folder, mode="offline", settings=quiet)

    @contextmanager
    def attached(self) -> Iterator[None]:
        self.run.watch(self.model, log="gradients", log_freq=1)
        with super().attached():
            yield
        self.run.unwatch(self.model)

    def log(self, step: int) -> None:
        self.run.log({})

    def close(self) -> None:
        self.run.finish()


PEERS: dict[str, type[Peer]] = {"tensorboardX": TensorboardX, "wandb.watch": Wandb}
