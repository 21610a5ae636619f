"""The rule `scale_collapse`."""

from collections.abc import Iterator

from ...datatypes.rows import Finding
from ..facts import Alarm, StepFacts
from .nonfinite import NonFinite


class ScaleCollapse(NonFinite):
    """Fires when overflows have halved the loss scale so often that fp16 gradients underflow."""

    name = "scale_collapse"
    title = "The loss scale collapsed"
    explains = ("diverging", "spike")
    repeats = False

    ALARMS = (Alarm.SCALE_COLLAPSED,)

    def on_checkpoint(self, facts: StepFacts) -> Iterator[Finding]:
        """A checkpoint has no loss scale."""
        return iter(())
