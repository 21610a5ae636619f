"""A number for each line of a corpus: its loss, its gradient's norm, and its influence."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from ..errors import UsageError
from ..measure.statistics import dots, norms
from ..util.ranks import Ranks
from .adapter_protocol import Adapter, Example, forward
from .evaluation import batch_of, evaluating, groups
from .examples import Corpus, Pair, Tokenizer, TooLong
from .inner_products import inner_products, twice_differentiable


@dataclass
class Score:
    """Without `tokens`, the pair was empty or overlong, and has no values."""

    corpus: str
    line: int
    tokens: int | None = None
    loss: float = math.nan
    grad_norm: float = math.nan
    influence: float = math.nan


class Scorer:
    """Computes the requested columns for lines, under one checkpoint."""

    def __init__(
        self, adapter: Adapter, grad_norm: bool, explained: Sequence[Tokenizer] = ()
    ) -> None:
        """`explained` gives the outputs to explain and then, if there are any, the right ones."""
        self._adapter = adapter
        self._parameters = [p for p in adapter.model.parameters() if p.requires_grad]
        self.noise = GradientNoise() if grad_norm else None
        self.columns = ["corpus", "line", "tokens", "loss"]
        self.columns += ["grad_norm"] * grad_norm + ["influence"] * bool(explained)
        self._direction = self._difference(explained) if explained else None

    def scores(self, tokenizer: Tokenizer, pairs: Sequence[Pair]) -> list[Score]:
        examples = [_leniently(tokenizer, pair) for pair in pairs]
        scores = [Score(tokenizer.corpus.name, pair.line) for pair in pairs]
        for group in groups(self._adapter, examples):
            for places in [[place] for place in group] if self.noise else [group]:
                with evaluating(self._adapter):
                    self._fill([scores[i] for i in places], [examples[i] for i in places])
        return scores

    def _fill(self, scores: Sequence[Score], examples: Sequence[Example]) -> None:
        batch = batch_of(self._adapter, examples)
        if self.noise:  # A norm is no inner product with a known direction: it needs its own pass.
            losses = forward(self._adapter, batch).sentence_losses
            gradient, (score,) = self._gradient(losses), scores
            found = norms(gradient)
            if not found.nonfinite.any():
                score.grad_norm = found.total
                self.noise.add(score.corpus, gradient, found.total)
            if self._direction:
                score.influence = float(dots(gradient, self._direction).sum())
        elif self._direction:
            with twice_differentiable(self._adapter.model):
                losses = forward(self._adapter, batch).sentence_losses
                products = inner_products(losses, self._parameters, self._direction)
            for score, product in zip(scores, products.tolist(), strict=True):
                score.influence = product
        else:
            with torch.no_grad():
                losses = forward(self._adapter, batch).sentence_losses
        lengths = (len(s.tgt) for s in self._adapter.vocabulary.sentences(batch))
        for score, loss, tokens in zip(scores, losses.tolist(), lengths, strict=True):
            score.tokens, score.loss = tokens, loss / tokens

    def _gradient(self, losses: Tensor) -> list[Tensor]:
        return list(torch.autograd.grad(losses.sum(), self._parameters, materialize_grads=True))

    def _difference(self, explained: Sequence[Tokenizer]) -> list[Tensor]:
        total = [torch.zeros_like(parameter) for parameter in self._parameters]
        for tokenizer, sign in zip(explained, (1, -1), strict=False):
            examples = list(tokenizer.examples())
            if not examples or not all(example.src for example in examples):
                raise UsageError(
                    f"{_names(tokenizer.corpus)} must hold sentences, and no empty line"
                )
            for group in groups(self._adapter, examples):
                with evaluating(self._adapter):
                    batch = batch_of(self._adapter, [examples[place] for place in group])
                    gradient = self._gradient(forward(self._adapter, batch).sentence_losses)
                torch._foreach_add_(total, gradient, alpha=sign)
        return total


class GradientNoise:
    """What the lines' gradients say together. It keeps one summed gradient for each corpus."""

    def __init__(self) -> None:
        self._sums: dict[str, list[Tensor]] = {}
        self._lines: Counter[str] = Counter()
        self._squared_norms = 0.0

    def add(self, corpus: str, gradient: list[Tensor], norm: float) -> None:
        if corpus not in self._sums:
            self._sums[corpus] = [torch.zeros_like(part) for part in gradient]
        torch._foreach_add_(self._sums[corpus], gradient)
        self._lines[corpus] += 1
        self._squared_norms += norm * norm

    def results(self, ranks: Ranks, corpora: Sequence[str]) -> dict[str, object]:
        """The simple noise scale (McCandlish et al., 2018), and the cosines between corpora."""
        shapes = [part.shape for part in next(iter(self._sums.values()), ())]
        gathered = ranks.gather((self._lines, self._squared_norms, shapes))
        lines = sum((own for own, _, _ in gathered), Counter())
        shapes = max((own for _, _, own in gathered), key=len)
        sums = {}
        for name in (name for name in corpora if lines[name]):
            own = self._sums.pop(name, None) or map(torch.zeros, shapes)
            sums[name] = [part.cpu() for part in own]
            ranks.add_up(sums[name])
        products = {(a, b): dots(sums[a], sums[b]).sum() for a in sums for b in sums if a <= b}

        count = np.float64(lines.total())
        with np.errstate(all="ignore"):  # One line, or a gradient of 0, leaves these undefined.
            mean_square = sum(squares for _, squares, _ in gathered) / count
            of_mean = sum(p * (1 + (a != b)) for (a, b), p in products.items()) / count**2
            noise = (mean_square - of_mean) / (1 - 1 / count)
            signal = (count * of_mean - mean_square) / (count - 1)
            cosines = {
                (a, b): float(
                    products[min(a, b), max(a, b)] / np.sqrt(products[a, a] * products[b, b])
                )
                for a, b in combinations(sums, 2)
            }
            # The estimate of the signal is negative where it is lost in the noise.
            scale = math.inf if signal <= 0 else float(noise / signal)
        return {"noise_scale": scale if count > 1 else math.nan, "corpus_cosines": cosines}


def _leniently(tokenizer: Tokenizer, pair: Pair) -> Example:
    try:
        return tokenizer.example(pair)
    except TooLong:
        return Example(pair.line, [], [])


def _names(corpus: Corpus) -> str:
    return " and ".join(text.name for text in (corpus.src, corpus.tgt) if text)
