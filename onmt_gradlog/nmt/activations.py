"""What goes on inside a translation model's attention, feed-forward layers and generator.

The statistics cover the real tokens of all the batches of a step. Each hook reduces its tensor on
the device, so that only a few numbers are copied to the host.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property, partial
from typing import cast

import torch
from torch import Tensor, nn

from ..analysis.adapter_protocol import Adapter
from ..capture.attention import head_logits
from ..capture.layout import InnerLayer, ModuleCall, first_output
from ..datatypes.measurements import ACTIVATION, Measurement
from ..datatypes.states import ENCODER
from ..diagnose.facts import AttentionSpread, DeadUnits
from ..measure.values import on_host
from ..training.quantity import Outputs, Quantity, Setup, StepContext
from ..training.schedule import Interval
from ..training.selected_parameters import BYTES_OF_STATISTICS
from ..util.error_trap import ErrorTrap
from .accumulation import Accumulation
from .model_calls import ModelCall

# Attention is run again on as many rows at once as give this many pairs of a query and a key.
_PAIRS_AT_ONCE = 1 << 21


class Activations(Quantity):
    """The kind `activation`."""

    name = "activations"
    kinds = (ACTIVATION,)
    switch = "log_hidden_states"
    intervals = ("states",)

    def __init__(self, setup: Setup, adapter: Adapter, passes: Accumulation, obstacle: str) -> None:
        """`obstacle` says why the inner layers may not be run again, or is empty."""
        super().__init__(setup)
        self._obstacle = obstacle
        self._adapter = adapter
        self._passes = passes
        self._readings: list[_Reading] = []

    def size(self) -> Mapping[Interval, int]:
        layout = self._adapter.layout
        rows = len(layout.attention_layers) + len(layout.feed_forward_layers) + 1
        return {"states": rows * BYTES_OF_STATISTICS}

    def hook_forward(self, hooks: ExitStack) -> None:
        # A step that overflowed, or that the trainer dropped, never came for its readings.
        self._readings = [one for one in self._readings if self._passes.has(one.call)]
        self._readings.append(_Reading(self._passes.current, self._adapter))
        self._readings[-1].attach(hooks, inner_layers=not self._obstacle)

    def on_gradients(self, step: StepContext) -> Outputs:
        readings, self._readings = [one for one in self._readings if one.call.is_counted], []
        parts: dict[str, list[Tensor]] = defaultdict(list)
        for reading in readings:
            for name, part in reading.results():
                parts[name].append(part)
        tables = dict(zip(parts, on_host([torch.stack(p) for p in parts.values()]), strict=True))
        stats, widest, dead = {}, {}, {}
        for name, table in tables.items():
            # Each row of a table is one part of a batch, and starts with its number of tokens.
            tokens, values = float(table[:, 0].sum()), table[:, 1:].double()
            if not tokens:
                continue
            if name.endswith("attention"):
                entropy, widest[name] = (values[:, :2].sum(dim=0) / tokens).tolist()
                stats[name] = {"entropy": entropy, "max_logit": float(values[:, 2].max())}
            elif name.endswith("feed_forward"):
                share = float((values.sum(dim=0) == 0).double().mean())
                stats[name], dead[name] = {"dead_fraction": share}, (share, int(tokens))
            else:
                stats[name] = {"log_z": float(values.sum()) / tokens}
        yield Measurement.of(ACTIVATION, "layer", stats)
        yield AttentionSpread(widest)
        yield DeadUnits(dead)


class _Reading:
    """The hooks on one call of the model, and the sums that they leave."""

    def __init__(self, call: ModelCall, adapter: Adapter) -> None:
        self.call = call
        self._adapter = adapter
        self._trap = ErrorTrap()
        self._sums: list[tuple[str, Tensor]] = []
        self._seen: set[str] = set()
        self._log_zs: list[Tensor] = []  # A loss in shards calls the generator several times.

    def attach(self, hooks: ExitStack, inner_layers: bool) -> None:
        def hook(module: nn.Module, read: Callable[[ModuleCall], None]) -> None:
            @torch.no_grad()
            def on_call(
                module: nn.Module,
                args: tuple[object, ...],
                kwargs: dict[str, object],
                output: object,
            ) -> None:
                read(ModuleCall(module, args, kwargs, output, sentences=None))

            trapped = self._trap.hook(on_call)
            hooks.enter_context(module.register_forward_hook(trapped, with_kwargs=True))

        for layer in self._adapter.layout.attention_layers if inner_layers else ():
            hook(layer.module, partial(self._read_attention, layer))
        for layer in self._adapter.layout.feed_forward_layers if inner_layers else ():
            first = getattr(layer.module, "w_1", getattr(layer.module, "gate_up_proj", None))
            if first is not None and hasattr(layer.module, "activation"):
                hook(first, partial(self._read_feed_forward, layer))
        generator = self._adapter.model.get_submodule("generator")
        if linear := next((m for m in generator.modules() if isinstance(m, nn.Linear)), None):
            hook(linear, self._read_logits)

    def results(self) -> Iterator[tuple[str, Tensor]]:
        self._trap.raise_if_failed()
        yield from self._sums
        is_real = self._real_targets.T if self.call.batches.is_time_first else self._real_targets
        if sum(map(len, self._log_zs)) >= is_real.numel():
            total = torch.cat(self._log_zs)[: is_real.numel()].where(is_real.flatten(), 0).sum()
            yield "generator", torch.stack([is_real.sum().float(), total])

    @cached_property
    def _real_targets(self) -> Tensor:
        return self.call.batch.gold != self._adapter.vocabulary.padding

    @cached_property
    def _real_sources(self) -> Tensor:
        sources, lengths = self.call.batch.src, self.call.batch.src_lengths
        positions = torch.arange(sources.shape[1], device=sources.device)
        return positions < lengths.to(sources.device)[:, None]

    def _real_tokens(self, layer: InnerLayer) -> Tensor | None:
        """(sentences, time). None at a layer's second call, which serves an alignment loss."""
        if layer.name in self._seen:
            return None
        self._seen.add(layer.name)
        return self._real_sources if layer.side == ENCODER else self._real_targets

    def _read_attention(self, layer: InnerLayer, call: ModuleCall) -> None:
        if (is_real := self._real_tokens(layer)) is None:
            return
        keys = max(is_real.shape[1], self.call.batch.src.shape[1])
        size = max(1, _PAIRS_AT_ONCE // (is_real.shape[1] * keys))
        for start in range(0, len(is_real), size):
            rows = slice(start, start + size)
            logits, is_query = head_logits(call, rows), is_real[rows]
            entropy = torch.special.entr(logits.softmax(dim=3)).sum(dim=3).mean(dim=1)
            widest = (logits[:, 0] != -torch.inf).sum(dim=2).log()
            largest = logits.amax(dim=(1, 3)).where(is_query, -torch.inf).max()
            sums = [values.where(is_query, 0).sum() for values in (entropy, widest)]
            self._sums.append((layer.name, torch.stack([is_query.sum().float(), *sums, largest])))

    def _read_feed_forward(self, layer: InnerLayer, call: ModuleCall) -> None:
        if (is_real := self._real_tokens(layer)) is not None:
            activation = cast(Callable[[Tensor], Tensor], layer.module.activation)
            is_active = (activation(first_output(call).clone()) != 0) & is_real[:, :, None]
            counts = torch.cat([is_real.sum().view(1), is_active.sum(dim=(0, 1))])
            self._sums.append((layer.name, counts.float()))

    def _read_logits(self, call: ModuleCall) -> None:
        self._log_zs.append(first_output(call).float().logsumexp(dim=-1).flatten())
