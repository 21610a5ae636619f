"""Mistakes that only a hand-written loop can make."""

import math
import traceback
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from ..capture.parameters import Parameters
from ..datatypes.rows import StepRow
from ..diagnose.facts import UntrainedParameters
from ..measure.statistics import summarize
from ..util.messages import logger
from ..util.shards import local

STILL_STEPS = 100
CEILING_STEPS = 5
RIVAL_STEPS = 20
IDLE_LOSSES = 2000  # More micro-batches than anyone accumulates into one step.
# By the module that runs its loop: a trainer's name, and our package for it.
_TRAINERS = {
    "transformers.trainer": ("Hugging Face's Trainer", "huggingface"),
    "lightning.pytorch.trainer.trainer": ("Lightning's Trainer", "lightning"),
    "pytorch_lightning.trainer.trainer": ("Lightning's Trainer", "lightning"),
}


class Untrained:
    """Finds trainable weights outside the optimizer. Only those that stay as they are count.

    Another optimizer, which we do not watch, may well train them.
    """

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self.is_judged = False
        self._before = {name: _look(tensors) for name, tensors in self._suspects().items()}

    def judge(self, held_elsewhere: Collection[int]) -> UntrainedParameters:
        """`held_elsewhere` holds the ids of the tensors that other watchers' optimizers have."""
        before, self._before, self.is_judged = self._before, {}, True
        unchanged = [
            name
            for name, tensors in self._suspects().items()
            if name in before and not any(id(tensor) in held_elsewhere for tensor in tensors)
            if _look(tensors) == before[name]
        ]
        parameters = self._parameters.tensors
        return UntrainedParameters(
            containers=[name for name in unchanged if name not in parameters],
            names=[name for name in unchanged if name in parameters],
        )

    def _suspects(self) -> dict[str, list[Tensor]]:
        parameters = self._parameters
        single = {name: [parameters.tensors[name]] for name in parameters.unheld()}
        return parameters.hidden() | single


def _look(tensors: list[Tensor]) -> list[list[float]]:
    return summarize(list(map(local, tensors))).table.tolist()


class IdleOptimizer:
    """Warns when the loop trains on without the optimizer that we watch, so nothing is recorded."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._has_stepped = False
        self._is_quiet = True  # Until it is attached, and again after its one warning.
        self._losses_since_step = 0
        # Other optimizers of the same weights, with their steps since ours last stepped.
        self._rivals: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        # Those that take turns with ours, and so have not replaced it.
        self._companions: WeakSet[Optimizer] = WeakSet()

    @contextmanager
    def attached(self) -> Iterator[None]:
        self._is_quiet = False
        with register_optimizer_step_post_hook(torch.compiler.disable(self._any_step)):
            yield
        for rival in self._rivals:
            self._warn_of(rival)
        if not self._has_stepped:
            self._warn_of_no_step("while it was watched")

    def stay_quiet(self) -> None:
        self._is_quiet = True

    def on_step(self) -> None:
        self._has_stepped, self._losses_since_step = True, 0
        self._companions.update(self._rivals)
        self._rivals.clear()

    def on_loss(self) -> None:
        self._losses_since_step += 1
        if self._losses_since_step == IDLE_LOSSES:
            self._warn_of_no_step(f"in the last {IDLE_LOSSES:,} calls of log_loss")

    def _any_step(self, optimizer: Optimizer, *args: object) -> None:
        if optimizer.param_groups is self._optimizer.param_groups or optimizer in self._companions:
            return
        ours = {id(p) for group in self._optimizer.param_groups for p in group["params"]}
        if any(id(p) in ours for group in optimizer.param_groups for p in group["params"]):
            self._rivals[optimizer] = self._rivals.get(optimizer, 0) + 1
            if self._rivals[optimizer] == RIVAL_STEPS:
                self._warn_of(optimizer)

    def _warn_of(self, rival: Optimizer) -> None:
        self._warn(
            f"another optimizer ({type(rival).__name__}) now trains these weights, and its steps "
            "are not recorded. Call watch() again with the new optimizer, and give start_step to "
            "continue this run"
        )

    def _warn_of_no_step(self, when: str) -> None:
        self._warn(
            f"the optimizer did not step {when}, so nothing was recorded. Call optimizer.step() "
            "in the loop, and give watch() the optimizer that the loop really uses"
        )

    def _warn(self, message: str) -> None:
        if not self._is_quiet:
            self._is_quiet = True
            logger.warning("gradlog: %s", message)


class HiddenClipping:
    """Warns of a loop that clips with arithmetic of its own: its gradients all have one norm."""

    def __init__(self) -> None:
        self._ceiling = 0.0
        self._seen: set[object] = set()

    def after_step(self, row: StepRow, norms: Mapping[str, float]) -> None:
        if len(self._seen) >= CEILING_STEPS or not row.grad_norm > 0:
            return
        if math.isclose(row.grad_norm, self._ceiling, rel_tol=5e-5):
            self._seen.add(tuple(norms.values()) if len(norms) > 1 else row.step)
        elif row.grad_norm > self._ceiling:
            self._ceiling, self._seen = row.grad_norm, set()
        if len(self._seen) >= CEILING_STEPS:
            logger.warning(
                "gradlog: the gradient norm keeps sitting at %.4g, so the loop seems to clip "
                "with code of its own, and grad is the clipped gradient. To record the true one, "
                "clip with torch.nn.utils.clip_grad_norm_",
                self._ceiling,
            )


def point_to_callback() -> None:
    """Warns if a trainer is making this step, since only the callback sees its batches."""
    callers = {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None)}
    for module, (trainer, package) in _TRAINERS.items():
        if module in callers:
            logger.warning(
                "gradlog: watch() is inside %s, where it cannot see the samples or the loss. "
                "Remove it, and give the trainer onmt_gradlog.%s.GradlogCallback",
                trainer,
                package,
            )
