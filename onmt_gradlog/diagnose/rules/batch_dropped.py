"""The rule `batch_dropped`."""

from collections.abc import Iterator

from ...datatypes.rows import Finding
from ...util.messages import counted
from ..facts import DroppedBatches
from ..rule import Rule


class BatchDropped(Rule):
    """Fires when the trainer runs out of memory on a batch of the writing rank, and goes on."""

    name = "batch_dropped"
    title = "Batches were dropped for lack of memory"

    def on_event(self, step: int, event: object) -> Iterator[Finding]:
        if not isinstance(event, DroppedBatches):
            return
        name = "batch"
        if not event.made_update:
            result = "and so made no update from any of them."
        elif event.reached_backward:
            name = "backward"
            result = (
                "during the backward pass. What that pass had reached by then still counts, so "
                "this step applied a partial gradient, mostly to the upper layers."
            )
        else:
            result = "before the backward pass, so they taught nothing."
        framework = self.run.trainer.framework
        yield self.finding(
            step,
            name,
            f"{framework} ran out of memory at step {step:,}, and dropped a batch.",
            f"{framework} ran out of memory and dropped {event.dropped} of this step's "
            f"{counted(event.total, 'batch')} {result} {self.advice.change('Lower', 'batch_size')} "
            "and raise accum_count, or remove long sentences with filtertoolong.",
        )
