"""Eval-mode passes over given sentences: what probes and `trace` share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from .isolation import evaluating, states_only, undisturbed
from ..capture.layout import GRADIENT_SIGNALS
from ..capture.sentences import StateCapture
from ..errors import UsageError
from ..util.globs import matches, unmatched
from ..records.rows import Sentence
from ..util.shadow import shadow
from ..opennmt import release
from ..capture.seq2seq import copies, describe, is_language_model, neighbours_matter
from .examples import Example
from ..opennmt.adapter import Words

BATCH_TOKENS = 1024


def choose_states(key: str, globs: Sequence[str], names: Sequence[str]) -> list[str]:
    if problems := unmatched(key, globs, names, "state that this model and input give"):
        raise UsageError(*problems)
    return [name for name in names if not globs or matches(name, globs)]


@dataclass
class Totals:
    loss: float = 0.0
    tokens: int = 0
    batches: int = 0


class Evaluator:
    """Without targets it runs the encoder alone."""

    def __init__(self, model: Any, loss: Any, vocabs: Any, has_targets: bool) -> None:
        self._model = model
        self._loss = loss
        self._vocabs = vocabs
        self._has_targets = has_targets
        self._words = Words(model, vocabs)
        self._layout = describe(model)
        self._batch_tokens = 0 if neighbours_matter(model, loss) else BATCH_TOKENS
        self.gaps = self._layout.gaps
        self.names = [
            name
            for name in self._layout.names()
            if has_targets or (name.startswith("encoder.") and not name.endswith(GRADIENT_SIGNALS))
        ]
        self.totals = Totals()

    def states(
        self, examples: Sequence[Example], names: Sequence[str], into_parameters: bool = False
    ) -> list[Sentence]:
        """One sentence per example, in order. Gradients are those of the summed loss."""
        found: dict[int, Sentence] = {}
        for group in self._groups(examples):
            with self._isolated(), nullcontext() if into_parameters else states_only(self._model):
                sentences = self._run(group, names, self._backward)
            found |= {example.line: s for example, s in zip(group, sentences, strict=True)}
        return [found.get(example.line) or self._empty(example, names) for example in examples]

    def last_word_gradients(self, examples: Sequence[Example]) -> list[Sentence]:
        """The decoder's `dh` and `dc` under the loss of each sentence's last word alone."""
        names = [n for n in self.names if n.startswith("decoder.") and n.endswith(GRADIENT_SIGNALS)]
        sentences = []
        for group in self._groups(examples):
            with (
                self._isolated(),
                states_only(self._model),
                shadow(self._loss, lambda_coverage=0.0),
            ):
                sentences += self._run(group, names, self._backward_from_last_word)
        return sentences

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        decoder = self._model.decoder
        with (
            undisturbed(self._model),
            evaluating(self._model),
            shadow(decoder, state=dict(decoder.state)),
            # These terms need an alignment file or a second model.
            shadow(self._loss, lambda_align=0.0, lm_generator=None, lm_prior_model=None),
            torch.enable_grad(),
        ):
            yield

    def _groups(self, examples: Sequence[Example]) -> Iterator[list[Example]]:
        group: list[Example] = []
        longest = 0
        for example in sorted((e for e in examples if e.src), key=lambda e: -len(e.src)):
            length = max(len(example.src), len(example.tgt))
            if group and max(longest, length) * (len(group) + 1) > self._batch_tokens:
                yield group
                group, longest = [], 0
            group.append(example)
            longest = max(longest, length)
        if group:
            yield group

    def _run(self, group: Sequence[Example], names: Sequence[str], backward: Any) -> list[Sentence]:
        model = self._model
        fields = [
            {"src": e.src, "tgt": e.tgt} | ({"src_feats": e.features} if e.features else {})
            for e in group
        ]
        device = next(model.parameters()).device
        batch = release.make_batch(fields, self._vocabs, copies(model), device)
        src, tgt, lengths = release.model_inputs(batch)
        sentences = self._words.sentences(src, tgt, lengths)
        for sentence, example in zip(sentences, group, strict=True):
            self._restore_words(sentence, example)

        capture = StateCapture(self._layout, names, sentences, self._words.target_length(tgt))
        if self._has_targets:
            with capture.attached():
                outputs = model(src, tgt, lengths)
            backward(batch, outputs, sentences)
        else:
            with capture.attached(), torch.no_grad():
                model.encoder(src, lengths)
        return capture.finish()

    def _backward(self, batch: Any, outputs: Any, sentences: Sequence[Sentence]) -> None:
        loss, stats = self._loss(batch, *outputs)
        loss.backward()
        self.totals.loss += stats.loss
        self.totals.tokens += stats.n_words
        self.totals.batches += 1

    def _backward_from_last_word(
        self, batch: Any, outputs: Any, sentences: Sequence[Sentence]
    ) -> None:
        target = release.model_inputs(batch)[1]
        masked = torch.full_like(target, self._words.padding_id)
        for row, sentence in enumerate(sentences):
            if len(sentence.tgt) >= 2:
                place = row, self._words.first_target + len(sentence.tgt) - 2
                release.batch_first(masked)[place] = release.batch_first(target)[place]
        self._loss(release.with_target(batch, masked), *outputs)[0].backward()

    def _restore_words(self, sentence: Sentence, example: Example) -> None:
        """The batch shows the special tokens; the example shows what `<unk>` stands for."""
        sentence.line = example.line
        start = max(0, len(sentence.src) - len(example.src))  # A language model's <s>.
        sentence.src[start:] = example.src[: len(sentence.src) - start]
        # A language model without a start token has nothing to predict its first word from.
        given = 1 if is_language_model(self._model) and not start else 0
        sentence.tgt[:-1] = example.tgt[given : given + len(sentence.tgt) - 1]
        if not self._has_targets:
            sentence.tgt = []

    def _empty(self, example: Example, names: Sequence[str]) -> Sentence:
        """No rows, but the same names and widths as any other sentence."""
        states = {n: torch.zeros(0, self._widths[n]) for n in names if n in self._widths}
        return Sentence([], [], example.line, states)

    @cached_property
    def _widths(self) -> dict[str, int]:
        """The units of each state, from a pass over a stand-in that counts toward nothing."""
        words = ["."] * 2
        stand_in = Example(0, words, words, [words] * len(self._vocabs.get("src_feats", [])))
        with self._isolated(), states_only(self._model), shadow(self, totals=Totals()):
            (sample,) = self._run([stand_in], self.names, self._backward)
        return {n: 0 if n == "attention" else state.shape[1] for n, state in sample.states.items()}
