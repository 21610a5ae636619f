"""Neutral descriptions of where a model's states can be seen."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ..records.rows import GATES

GRADIENT_SIGNALS = (".dh", ".dc")


@dataclass(frozen=True)
class Site:
    """A tensor that passes through a module.

    `pick` finds it among the module's arguments and output. `arrange` turns it, or its
    gradient, into (batch, time, units).
    """

    module: nn.Module
    pick: Callable[[tuple[Any, ...], Any], Tensor]
    arrange: Callable[[Tensor], Tensor] = lambda tensor: tensor


@dataclass(frozen=True)
class Signal:
    """A state that is the value at a site, or the gradient there if its name ends in `.dh`."""

    name: str
    site: Site


@dataclass(frozen=True)
class Recurrent:
    """A fused `nn.LSTM` or `nn.GRU`, or a stack of cells that is called once per token."""

    side: str
    source: nn.RNNBase | Sequence[nn.RNNCellBase]

    @property
    def cell(self) -> str:
        module = self.source if isinstance(self.source, nn.RNNBase) else self.source[0]
        return "LSTM" if isinstance(module, nn.LSTM | nn.LSTMCell) else "GRU"

    @property
    def layers(self) -> int:
        return self.source.num_layers if isinstance(self.source, nn.RNNBase) else len(self.source)

    @property
    def directions(self) -> int:
        return 2 if isinstance(self.source, nn.RNNBase) and self.source.bidirectional else 1

    def prefix(self, layer: int, direction: int) -> str:
        return f"{self.side}.l{layer}{'_reverse' * direction}."

    def names(self) -> list[str]:
        memory = ("h", "c", "dh", "dc") if self.cell == "LSTM" else ("h", "dh")
        names = [
            self.prefix(layer, direction) + signal
            for layer in range(self.layers)
            for direction in range(self.directions)
            for signal in (*memory, *GATES[self.cell])
        ]
        return [*names, "encoder.final"] if self.side == "encoder" else names


@dataclass
class Layout:
    recurrent: list[Recurrent] = field(default_factory=list)
    signals: list[Signal] = field(default_factory=list)
    # What this model cannot offer, in words for the log.
    gaps: list[str] = field(default_factory=list)

    def names(self) -> list[str]:
        names = [name for stack in self.recurrent for name in stack.names()]
        names += [signal.name for signal in self.signals]
        return sorted(names, key=lambda name: "eda".index(name[0]))  # Encoder, decoder, attention.
