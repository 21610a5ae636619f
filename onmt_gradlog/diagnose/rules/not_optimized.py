"""The rule `not_optimized`."""

from collections.abc import Iterator

from ...datatypes.rows import Finding
from ...util.messages import listed
from ..facts import UntrainedParameters
from ..rule import Rule


class NotOptimized(Rule):
    """Fires when a plain list or dict hides a layer, or the optimizer lacks a trainable weight."""

    name = "not_optimized"
    title = "Some parameters are never trained"
    explains = ("not_learning", "no_gradient")

    def on_event(self, step: int, event: object) -> Iterator[Finding]:
        if not isinstance(event, UntrainedParameters):
            return
        for name in event.containers:
            yield self.finding(
                step,
                name,
                f"The layers in {name} are never trained, because it is a plain Python container.",
                f"{name} is a plain Python container, so torch does not see the layers in it: "
                "they are neither trained nor saved. Use nn.ModuleList or nn.ModuleDict.",
            )
        if event.names:
            yield self.finding(
                step,
                event.names[0],
                f"The optimizer does not hold {listed(event.names, 1)}, so it is never trained.",
                f"The optimizer does not hold {listed(event.names)}, though trainable. Build the "
                "optimizer after the whole model, or freeze them with requires_grad_(False).",
            )
