"""The size of each layer's output in a user's model, and the dead units of its ReLUs."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..datatypes.measurements import ACTIVATION, STATE, Measurement
from ..diagnose.facts import DeadUnits
from ..measure.values import on_host
from ..training.quantity import Outputs, Quantity, Setup, StepContext
from ..training.schedule import Interval
from ..training.selected_parameters import BYTES_OF_STATISTICS
from ..util.error_trap import ErrorTrap
from ..util.intercept import intercept
from ..util.passes import is_plain_training_pass
from .batch_labels import BatchLabels
from .model import unwrapped

_RNN_LAYER = re.compile(r"(.+)\.l(\d+)")
Read = Callable[[Tensor], None]


class LayerOutputs(Quantity):
    """The kind `activation`. Padding is left out where `log_batch` has given the lengths."""

    name = "activations"
    kinds = (ACTIVATION,)
    switch = "log_hidden_states"
    intervals = ("states",)

    def __init__(self, setup: Setup, why_no_hooks: str) -> None:
        super().__init__(setup)
        self._model = unwrapped(setup.parameters.model)[1]
        self._can_hook = not why_no_hooks
        self._lengths: list[int] | None = None
        self._reset()

    def begin_batch(self, labels: BatchLabels) -> None:
        self._lengths = labels.lengths

    def size(self) -> Mapping[Interval, int]:
        return {"states": len(self.setup.parameters.layers) * BYTES_OF_STATISTICS}

    def hook_forward(self, hooks: ExitStack) -> None:
        self._reset()
        if not self._can_hook:
            return
        modules = {name or "model": module for name, module in self._model.named_modules()}
        readers: list[tuple[nn.Module, Read]] = []
        for layer in self.setup.parameters.layers:
            if (module := _module_of(layer, modules)) is not None:
                readers.append((module, partial(self._read_size, layer)))
        for name, module in modules.items():
            if isinstance(module, nn.ReLU):
                readers.append((module, partial(self._read_units, name)))
        for module, read in readers:
            hooks.enter_context(intercept(module, "forward", partial(self._forward, read)))

    def on_gradients(self, step: StepContext) -> Outputs:
        self._trap.raise_if_failed()
        # A pass in the other mode was a validation, even if it kept its gradients on.
        mode = True if any(training for training, _ in self._sizes) else self._model.training
        sizes = {name: parts for (was, name), parts in self._sizes.items() if was == mode}
        found = {}
        for name, table in zip(sizes, on_host(list(map(torch.stack, sizes.values()))), strict=True):
            norms, largest = table.double().numpy().T
            rms = np.hypot.reduce(norms) / math.sqrt(self._counts[mode, name])
            found[name] = {"rms": float(rms), "max": float(largest.max())}
        found = self._from_states(step) | found
        in_order = {name: found[name] for name in self.setup.parameters.layers if name in found}
        yield Measurement.of(ACTIVATION, "layer", in_order)
        active = on_host([is_active for is_active, _ in self._units.values()])
        shares = [1 - float(is_active.float().mean()) for is_active in active]
        tokens = [count for _, count in self._units.values()]
        yield DeadUnits(dict(zip(self._units, zip(shares, tokens, strict=True), strict=True)))
        self._reset()

    def _reset(self) -> None:
        self._trap = ErrorTrap()
        self._lengths = None
        # By the model's mode and the layer: the norm and the largest value of each call's output.
        self._sizes: dict[tuple[bool, str], list[Tensor]] = defaultdict(list)
        self._counts: dict[tuple[bool, str], int] = defaultdict(int)
        self._units: dict[str, tuple[Tensor, int]] = {}

    def _forward(
        self, read: Read, plain: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        result = plain(*args, **kwargs)
        if is_plain_training_pass():
            with self._trap.catching(), torch.no_grad():
                first = next((leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf)), None)
                if first is not None and first.is_floating_point() and first.numel():
                    read(self._real_tokens(first.detach()))
        return result

    def _real_tokens(self, output: Tensor) -> Tensor:
        lengths = self._lengths
        if not lengths or output.dim() != 3 or len(lengths) not in output.shape[:2]:
            return output
        by_row = output if len(output) == len(lengths) else output.transpose(0, 1)
        if not 0 < max(lengths) <= by_row.shape[1]:
            return output
        return torch.cat([row[:length] for row, length in zip(by_row, lengths, strict=True)])

    def _read_size(self, layer: str, output: Tensor) -> None:
        key, values = (self._model.training, layer), output.float()
        # Row by row, since one long sum in float32 loses digits.
        norm = values.norm(dim=-1).norm() if values.dim() else values.abs()
        self._sizes[key].append(torch.stack([norm, values.max()]))
        self._counts[key] += values.numel()

    def _read_units(self, name: str, output: Tensor) -> None:
        """Only a module's first call counts, since one ReLU may serve several layers."""
        if name not in self._units and output.dim() > 1:
            units = output.movedim(1, -1) if output.dim() > 3 else output  # An image's channels.
            by_token = units.flatten(0, -2)
            self._units[name] = (by_token != 0).any(dim=0), len(by_token)

    def _from_states(self, step: StepContext) -> dict[str, dict[str, float]]:
        """The lower layers of a fused RNN show only in the states of the sampled sentences."""
        states, found = step.measurement(STATE), {}
        if states is not None:
            rms, largest = states.values("rms", "state"), states.values("max", "state")
            for layer in self.setup.parameters.layers:
                if names := [name for name in (f"{layer}.h", f"{layer}_reverse.h") if name in rms]:
                    mean_square = sum(rms[name] ** 2 for name in names) / len(names)
                    found[layer] = {
                        "rms": mean_square**0.5,
                        "max": max(map(largest.__getitem__, names)),
                    }
        return found


def _module_of(layer: str, modules: Mapping[str, nn.Module]) -> nn.Module | None:
    """The module whose output is this layer's. A fused RNN returns that of its top layer."""
    if match := _RNN_LAYER.fullmatch(layer):
        rnn = modules.get(match[1])
        if isinstance(rnn, nn.RNNBase):
            return rnn if int(match[2]) == rnn.num_layers - 1 else None
    return modules.get(layer)
