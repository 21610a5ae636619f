"""What goes on inside a model's layers: their outputs, their attention and their dead units.

The statistics cover the real tokens of a step's batches. Each hook reduces its tensor on the
device, a few rows at a time, so that only a few numbers are copied to the host.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ...capture.attention_scores import Scores, noting_scores
from ...datatypes.measurements import ACTIVATION, STATE, Measurement
from ...diagnose.facts import AttentionSpread, DeadUnits
from ...measure.values import on_host, widened
from ...util.error_trap import ErrorTrap
from ...util.intercept import intercept
from ...util.memory import spare_bytes
from ...util.passes import is_plain_training_pass
from ..quantity import Outputs, Quantity, Setup, StepContext
from ..schedule import Interval
from ..selected_parameters import BYTES_OF_STATISTICS

_MOST_VALUES_AT_ONCE = 1 << 24


class Site(NamedTuple):
    """A module that we read, what we read of it, and the name of its row in the table."""

    name: str
    module: nn.Module
    kind: Literal["output", "units", "attention", "logits"]
    side: str = ""
    activation: Callable[[Tensor], Tensor] | None = None  # For units, if it follows the module.


@dataclass
class Batch:
    """What an adapter knows of the batch, or the batches, that one set of hooks will see."""

    # For a side: (rows, time), true at the real tokens. None if that is not known.
    real_tokens: Callable[[str], Tensor | None]
    counts: Callable[[], bool] = lambda: True  # Not if the trainer has dropped it.
    is_time_first: bool = False  # Of the logits.
    is_running: Callable[[], bool] = is_plain_training_pass


class Activations(Quantity):
    """The kind `activation`."""

    name = "activations"
    kinds = (ACTIVATION,)
    facts = (AttentionSpread, DeadUnits)
    switch = "log_hidden_states"
    intervals = ("states",)

    def __init__(
        self, setup: Setup, sites: Callable[[], Sequence[Site]], batch: Callable[[], Batch]
    ) -> None:
        super().__init__(setup)
        self._sites = sites
        self._batch = batch
        self._readings: list[Reading] = []

    def size(self) -> Mapping[Interval, int]:
        return {"states": len(self._sites()) * BYTES_OF_STATISTICS}

    def hook_forward(self, hooks: ExitStack) -> None:
        self._readings.append(Reading(self.setup.parameters.model, self._batch()))
        self._readings[-1].attach(self._sites(), hooks)

    def drop_sample(self) -> None:
        self._readings = []

    def on_gradients(self, step: StepContext) -> Outputs:
        readings, self._readings = [one for one in self._readings if one.batch.counts()], []
        known = self._of_lower_rnn_layers(step.measurement(STATE))
        yield from activations_of(readings, known, list(self.setup.parameters.layers))

    def _of_lower_rnn_layers(self, states: Measurement | None) -> dict[str, dict[str, float]]:
        """Inside a fused RNN, those show only in the states of the sampled sentences."""
        found = {}
        if states is not None and any(site.kind == "output" for site in self._sites()):
            rms, largest = states.values("rms", "state"), states.values("max", "state")
            for layer in self.setup.parameters.layers:
                if names := [name for name in (f"{layer}.h", f"{layer}_reverse.h") if name in rms]:
                    mean_square = sum(rms[name] ** 2 for name in names) / len(names)
                    found[layer] = {"rms": mean_square**0.5, "max": max(largest[n] for n in names)}
        return found


def activations_of(
    readings: Sequence["Reading"], known: dict[str, dict[str, float]], order: Sequence[str] = ()
) -> Iterator[object]:
    """The measurement and the facts. `known` has statistics from elsewhere, and gains the rest."""
    parts: dict[tuple[str, str], list[Tensor]] = defaultdict(list)
    for reading in readings:
        for site, sums in reading.results():
            parts[site.name, site.kind].append(sums)
    stats, widest, dead = defaultdict(dict, known), {}, {}
    tables = on_host([torch.stack(rows) for rows in parts.values()])
    for (name, kind), table in zip(parts, tables, strict=True):
        # Each row of a table is one part of a batch, and starts with its number of tokens.
        tokens, values = float(table[:, 0].double().sum()), table[:, 1:].double().numpy()
        if not tokens:
            continue
        if kind == "output":
            rms = np.hypot.reduce(values[:, 0]) / math.sqrt(tokens)
            stats[name] |= {"rms": float(rms), "max": float(values[:, 1].max())}
        elif kind == "attention":
            entropy, widest[name] = (values[:, :2].sum(axis=0) / tokens).tolist()
            stats[name] |= {"entropy": entropy, "max_logit": float(values[:, 2].max())}
        elif kind == "units":
            dead[name] = float((values.sum(axis=0) == 0).mean()), int(tokens)
            stats[name]["dead_fraction"] = dead[name][0]
        else:
            stats[name]["log_z"] = float(values.sum()) / tokens
    names = [name for name in order if name in stats and "rms" in stats[name]]
    yield Measurement.of(ACTIVATION, "layer", {name: stats[name] for name in [*names, *stats]})
    if widest:
        yield AttentionSpread(widest)
    if dead:
        yield DeadUnits(dead)


class Reading:
    """The hooks on a model, and the sums that they leave."""

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        self.batch = batch
        self._model = model
        self._trap = ErrorTrap()
        self._sums: dict[bool, list[tuple[Site, Tensor]]] = {True: [], False: []}  # By its mode.
        self._seen: set[tuple[bool, str, str]] = set()
        self._log_zs: dict[Site, list[Tensor]] = defaultdict(list)  # A loss in shards has several.

    def attach(self, sites: Sequence[Site], hooks: ExitStack) -> None:
        for site in sites:
            wrapper = self._trap.around(partial(self._read, site))
            if site.kind == "attention":
                wrapper = partial(self._attend, site)
            hooks.enter_context(intercept(site.module, "forward", wrapper))

    def results(self) -> Iterator[tuple[Site, Tensor]]:
        self._trap.raise_if_failed()
        # A pass in eval mode beside one in training mode was a validation.
        yield from self._sums[True] or self._sums[False]
        for site, parts in self._log_zs.items():
            is_real = self.batch.real_tokens(site.side)
            if is_real is not None and sum(map(len, parts)) >= is_real.numel():
                flat = (is_real.T if self.batch.is_time_first else is_real).flatten()
                total = torch.cat(parts)[: len(flat)].where(flat, 0).sum()
                yield site, torch.stack([flat.sum().float(), total])

    def _is_first_call(self, site: Site) -> bool:
        """One ReLU may serve several layers, and a second call of attention an alignment loss."""
        key = self._model.training, site.name, site.kind
        is_first = key not in self._seen
        self._seen.add(key)
        return is_first

    def _add(self, site: Site, *sums: Tensor) -> None:
        flat = torch.cat([part.float().reshape(-1) for part in sums])
        self._sums[self._model.training].append((site, flat))

    def _read(self, site: Site, result: object, /, *args: object, **kwargs: object) -> None:
        output = next((leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)), None)
        if output is None or not (self.batch.is_running() and output.is_floating_point()):
            return
        output = output.detach()
        if site.kind == "logits":
            rows = output.flatten(0, -2)
            parts = rows.split(_rows_at_once(rows.shape, rows.device))
            self._log_zs[site] += [part.float().logsumexp(dim=1) for part in parts]
        elif site.kind == "output" and output.numel():
            self._read_size(site, torch.atleast_1d(output))
        elif site.kind == "units" and output.dim() > 1 and self._is_first_call(site):
            self._read_units(site, site.activation(output.clone()) if site.activation else output)

    def _read_size(self, site: Site, output: Tensor) -> None:
        # Token by token, since one long sum in float32 loses digits.
        norms = torch.linalg.vector_norm(output, dim=-1, dtype=widened(output.dtype))
        is_real = self._real_tokens(site, norms)
        largest = output.amax(dim=-1).where(is_real, -torch.inf).max()
        self._add(site, is_real.sum() * output.shape[-1], norms.where(is_real, 0).norm(), largest)

    def _read_units(self, site: Site, output: Tensor) -> None:
        units = output.movedim(1, -1) if output.dim() > 3 else output  # An image's channels.
        is_real = self._real_tokens(site, units[..., 0])
        is_active = (units != 0).logical_and_(is_real.unsqueeze(-1))
        self._add(site, is_real.sum(), is_active.flatten(0, -2).any(dim=0))

    def _attend(
        self, site: Site, plain: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        with ExitStack() as undo:
            with self._trap.catching():
                if self.batch.is_running():
                    read = partial(self._read_attention, site)
                    undo.enter_context(noting_scores(site.module, read, self._trap))
            return plain(*args, **kwargs)

    @torch.no_grad()
    def _read_attention(self, site: Site, scores: Scores, shape: torch.Size) -> None:
        if not self._is_first_call(site):
            return
        first_row = scores(slice(1))[:, 0, :, 0]
        is_real = self._real_tokens(site, first_row.expand(shape[0], -1))
        size = _rows_at_once(shape, first_row.device)
        for start in range(0, shape[0], size):
            logits, is_query = scores(slice(start, start + size)), is_real[start : start + size]
            keys = (logits[:, 0] != -torch.inf).sum(dim=2)
            is_query = is_query & (keys > 0)
            entropy = torch.special.entr(logits.softmax(dim=3)).sum(dim=3).mean(dim=1)
            largest = logits.amax(dim=(1, 3)).where(is_query, -torch.inf).max()
            sums = [values.where(is_query, 0).sum() for values in (entropy, keys.log())]
            self._add(site, is_query.sum(), *sums, largest)

    def _real_tokens(self, site: Site, by_token: Tensor) -> Tensor:
        """Of the shape of `by_token`, whose rows may be on either of its two axes."""
        is_real = self.batch.real_tokens(site.side)
        if is_real is not None and by_token.dim() == 2:
            for axis in (0, 1):
                spare = by_token.shape[1 - axis] - is_real.shape[1]
                if by_token.shape[axis] == len(is_real) and spare >= 0:
                    padded = nn.functional.pad(is_real, (0, spare)) if spare else is_real
                    return padded.to(by_token.device).movedim(0, axis)
        return torch.ones_like(by_token, dtype=torch.bool)


def _rows_at_once(shape: torch.Size, device: torch.device) -> int:
    """A part needs a few temporary tensors of four bytes a value."""
    values = _MOST_VALUES_AT_ONCE if device.type == "cpu" else spare_bytes(device) / 32
    return max(1, int(min(values, _MOST_VALUES_AT_ONCE) // shape[1:].numel()))
