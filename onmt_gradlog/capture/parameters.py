"""A model's parameters by name, with their groups, their aliases and their gates."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from ..util.globs import matches, unmatched
from ..records.rows import GATES

_CELLS = {"LSTM": (nn.LSTM, nn.LSTMCell), "GRU": (nn.GRU, nn.GRUCell)}


class Parameters:
    """A shared parameter goes by its first name, and a glob matches any of its names.

    `optimized` is asked at every step, since a loop may add a parameter group at any time.
    """

    def __init__(
        self,
        model: nn.Module,
        group_names: Sequence[str],
        optimized: Callable[[], Iterable[Tensor]] | None = None,
    ) -> None:
        self.model = model
        self._optimized = optimized or model.parameters
        self.tensors: dict[str, Tensor] = {}
        self.aliases: dict[str, list[str]] = {}
        first_names: dict[int, str] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if parameter.is_floating_point() or parameter.is_complex():
                first = first_names.setdefault(id(parameter), name)
                self.tensors[first] = parameter
                self.aliases.setdefault(first, []).append(name)

        self.groups = {"model": list(self.tensors)}
        for group in group_names:
            members = [name for name in self.tensors if name.startswith(group + ".")]
            if members:
                self.groups["model.model" if group == "model" else group] = members

        # The optimizer may also hold tensors from outside the model, such as a loss's own.
        outsiders = (tensor for tensor in self._optimized() if id(tensor) not in first_names)
        for index, tensor in enumerate(outsiders):
            self.tensors[f"optimizer.{index}"] = tensor
            self.aliases[f"optimizer.{index}"] = [f"optimizer.{index}"]

        self.gates = {
            first_names[id(weight)]: GATES[cell]
            for module in model.modules()
            for cell, classes in _CELLS.items()
            if isinstance(module, classes)
            for name, weight in module.named_parameters(recurse=False)
            if name.startswith(("weight_ih", "weight_hh"))
        }

    def matching(self, globs: Sequence[str]) -> list[str]:
        return [
            name
            for name, aliases in self.aliases.items()
            if any(matches(alias, globs) for alias in aliases)
        ]

    def unmatched(self, key: str, globs: Sequence[str]) -> list[str]:
        names = [alias for aliases in self.aliases.values() for alias in aliases]
        return unmatched(key, globs, names, "parameter")

    def optimized(self) -> dict[str, Tensor]:
        held = {id(tensor) for tensor in self._optimized()}
        return {name: tensor for name, tensor in self.tensors.items() if id(tensor) in held}

    def gradients(self) -> dict[str, Tensor]:
        """Only the optimizer's: nothing zeroes or unscales the `.grad` of any other parameter."""
        return {name: p.grad for name, p in self.optimized().items() if p.grad is not None}

    def hidden(self) -> list[str]:
        """Where a plain list or dict hides trainable parameters from torch and the optimizer."""
        known = {id(tensor) for tensor in self.tensors.values()}
        return [
            f"{prefix}.{attribute}".lstrip(".")
            for prefix, module in self.model.named_modules()
            for attribute, value in vars(module).items()
            if attribute not in ("_modules", "_parameters")
            if any(p.requires_grad and id(p) not in known for p in _contained(value, depth=3))
        ]


def _contained(value: Any, depth: int) -> Iterator[Tensor]:
    if not depth or not isinstance(value, dict | list | tuple | set):
        return
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, nn.Module):
            yield from item.parameters()
        elif isinstance(item, nn.Parameter):
            yield item
        else:
            yield from _contained(item, depth - 1)
