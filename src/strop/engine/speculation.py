"""Guesses the next few tokens, so that one pass of the model can check them all.

The model still draws every token, with the same random numbers. A guess that equals the draw only
spares a pass, so the output is the same with any guesser, and with none.
"""

from typing import Protocol

from strop.engine.pacing import Pacer
from strop.engine.pages import PagePool
from strop.engine.runner import Runner
from strop.engine.scheduler import Span
from strop.engine.sequence import Sequence

NGRAM_SIZES = 4, 3, 2
WORTH_CHECKING = 0.25  # the least chance of being reached and right that earns a guess its row
MEMORY = 0.97  # how much of the record of hits outlasts one more guess


class Guesser(Protocol):
    def __call__(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Up to so many next tokens for each sequence."""


def look_up(counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
    """What followed when a sequence's last few tokens last came up in it."""
    guesses = {}
    for sequence, count in counts.items():
        text = "".join(map(chr, sequence.token_ids))  # for the speed of `rfind`
        for size in NGRAM_SIZES:
            if (found := text.rfind(text[-size:], 0, -1)) >= 0:
                guesses[sequence] = sequence.token_ids[found + size : found + size + count]
                break
    return guesses


class Drafter:
    """A smaller model's greedy tokens. Its cache has the same page numbers as the main one.

    It reads a sequence only when asked to guess, so it costs nothing while guessing is off.
    """

    def __init__(self, runner: Runner, vocabulary: int, step_tokens: int) -> None:
        self.runner, self.vocabulary, self.step_tokens = runner, vocabulary, step_tokens

    def __call__(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        virtual, model = self.runner.virtual, self.runner.model
        ends = {sequence: virtual + len(sequence.token_ids) for sequence in counts}
        guesses: dict[Sequence, list[int]] = {
            sequence: []
            for sequence, count in counts.items()
            if ends[sequence] + count <= model.renderer.context_length
            and max(sequence.token_ids[max(sequence.drafted - virtual, 0) :]) < model.vocabulary
        }
        while active := [s for s, guess in guesses.items() if len(guess) < counts[s]]:
            spans, budget = [], self.step_tokens
            for sequence in active:
                start, guess = sequence.drafted, guesses[sequence]
                if end := min(ends[sequence] + len(guess) - start, budget):
                    spans.append(Span(sequence, start, start + end, guess))
                    sequence.drafted, budget = start + end, budget - end
            logits = self.runner.logits(spans, [1] * len(spans))
            for span, token in zip(
                spans, logits[:, : self.vocabulary].argmax(-1).tolist(), strict=True
            ):
                if span.end >= ends[span.sequence]:
                    guesses[span.sequence].append(token)
        return guesses


class Speculation:
    def __init__(self, guesser: Guesser, most: int) -> None:
        self.guesser, self.most = guesser, most
        self.guessed = self.accepted = 0
        self._hits = self._tries = 1.0
        self._pacers: dict[int, Pacer] = {}

    def pacer(self, batch_size: int) -> Pacer:
        """A guess is nearly free in a small batch, and costs a token's work in a large one."""
        if (size := 1 << batch_size.bit_length() - 1) not in self._pacers:
            self._pacers[size] = Pacer(size)
        return self._pacers[size]

    def extend(self, spans: list[Span], pool: PagePool, step_tokens: int) -> list[Span]:
        """Adds guesses to the spans of a decoding step, as far as there is room."""
        chance = self._hits / self._tries
        depth = 1 + sum(chance**place >= WORTH_CHECKING for place in range(2, self.most + 1))
        depth, counts = min(depth, step_tokens // len(spans) - 1), {}
        for span in spans:
            sequence = span.sequence
            count = min(depth, sequence.max_length - len(sequence.token_ids) - 1)
            if count > 0 and pool.free > len(spans) and pool.grow(sequence, span.end + count):
                counts[sequence] = count
        guesses = self.guesser(counts)
        return [span.with_guess(guesses.get(span.sequence, [])) for span in spans]

    def note(self, guessed: int, accepted: int) -> None:
        self.guessed, self.accepted = self.guessed + guessed, self.accepted + accepted
        for place in range(min(accepted + 1, guessed)):  # those after a miss were never tried
            self._hits = self._hits * MEMORY + (place < accepted)
            self._tries = self._tries * MEMORY + 1
