"""Runs a training step's passes again, with their dropout, to find the lines that did it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.layout import Layout, Signal
from ..capture.parameters import Parameters
from ..capture.state_capture import Selection, StateCapture
from ..datatypes.states import Origin
from ..diagnose.evidence import Evidence, Suspect
from ..util.messages import describe_error
from ..util.shadow import shadow
from .adapter_protocol import Adapter, Batch, forward
from .blame import Blame
from .inner_products import inner_products, twice_differentiable
from .isolation import states_only, undisturbed


@dataclass(frozen=True)
class Pass:
    """All that it takes to repeat one call of the model in training."""

    native: Any
    batch: Callable[[], Batch]  # Most passes are never looked at again.
    origins: Callable[[], Sequence[Origin] | None]
    decoder_state: dict[str, Any]
    rewind: Callable[[], None]
    autocast: Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Replay:
    """Of this rank's passes. It changes nothing, and a failure is only a caveat."""

    adapter: Adapter
    parameters: Parameters
    passes: Sequence[Pass]
    divisor: float  # What the summed loss was divided by, on its way to `grad`.

    def shares(self, gradients: Mapping[str, Tensor], norm: float) -> Evidence:
        """Each sentence's ⟨gᵢ, G⟩ / ‖G‖². One pass at a time bounds the memory."""
        params = [self.parameters.tensors[name] for name in gradients]
        suspects: dict[tuple[int, int], Suspect] = {}
        evidence = self._evidence()
        with _as_caveat(evidence):
            for one in self.passes:
                with self._again(one) as batch, twice_differentiable(self.adapter):
                    with one.autocast():
                        losses = forward(self.adapter, batch).sentence_losses
                    found = inner_products(losses, params, list(gradients.values()), norm)
                for row, suspect in enumerate(self._suspects(one, found.tolist())):
                    # The chunks of one sentence add up.
                    own = suspects.setdefault((id(one.native), row), suspect._replace(share=0.0))
                    share = own.share + suspect.share / norm / self.divisor
                    suspects[id(one.native), row] = own._replace(share=share)
            evidence.suspects = list(suspects.values())
        return evidence

    def fault(self, loss_scale: float) -> Evidence:
        """The first module to go bad, and the sentences whose own loss or gradient does."""
        evidence = self._evidence()
        with _as_caveat(evidence):
            for one in self.passes:
                everyone = self._suspects(one, None)
                evidence.batch += everyone
                blame, bad = self._blame(one, loss_scale)
                evidence.suspects += [s for s, own in zip(everyone, bad, strict=True) if own]
                if blame.place and not evidence.place:
                    evidence.place, evidence.culprit = blame.place, blame.culprit
        return evidence

    def _blame(self, one: Pass, loss_scale: float) -> tuple[Blame, list[bool]]:
        blame, capture = Blame(self.adapter.model), _at_embeddings(self.adapter.layout)
        with self._again(one) as batch, states_only(self.adapter.model):
            with blame.attached(), capture.attached(), one.autocast():
                losses = forward(self.adapter, batch).sentence_losses
            blame.check("loss", "the loss", losses.sum())
            (losses.sum() * (loss_scale / self.divisor)).backward()
        # Sentences do not mix, so a bad gradient anywhere in one arrives at its own embeddings.
        bad = ~losses.isfinite()
        for kept in (*capture.tape.values.values(), *capture.tape.gradients.values()):
            bad |= ~kept.flatten(1).isfinite().all(dim=1)
        return blame, bad.tolist()

    @contextmanager
    def _again(self, one: Pass) -> Iterator[Batch]:
        model: Any = self.adapter.model
        with undisturbed(model), shadow(model.decoder, state=dict(one.decoder_state)):
            one.rewind()
            with self.adapter.plain_kernels():
                yield one.batch()

    def _suspects(self, one: Pass, shares: list[float] | None) -> list[Suspect]:
        sentences = self.adapter.vocabulary.sentences(one.batch())
        origins = one.origins() or [Origin(None, None)] * len(sentences)
        rows = zip(origins, sentences, shares or [math.nan] * len(sentences), strict=True)
        return [Suspect(origin, sentence.text, share) for origin, sentence, share in rows]

    def _evidence(self) -> Evidence:
        rnns = (m for m in self.adapter.model.modules() if isinstance(m, nn.RNNBase))
        uses_cudnn = self.parameters.device.type == "cuda" and torch.backends.cudnn.enabled
        if uses_cudnn and any(rnn.dropout and rnn.num_layers > 1 for rnn in rnns):
            return Evidence(caveats=["The dropout inside cuDNN's RNN could not be replayed."])
        return Evidence()


@contextmanager
def _as_caveat(evidence: Evidence) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The diagnosis must not get in the way of the verdict.
        evidence.caveats.append(f"The step could not be replayed ({describe_error(error)}).")
        evidence.failed = True


def _at_embeddings(layout: Layout) -> StateCapture:
    values = [p for p in layout.parts if isinstance(p, Signal) and p.key.signal == "embedding"]
    both = Layout([*values, *(Signal(s.key._replace(signal="dh"), s.site) for s in values)])
    return StateCapture(Selection(both, both.offered()), None)
