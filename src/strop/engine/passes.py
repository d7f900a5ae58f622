"""The scheduler's spans, laid out as the inputs of one forward pass."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from strop.engine.pages import cached_tokens
from strop.engine.scheduler import Span
from strop.kernels.layouts import PagedLayout, power_of_two

FEWEST_PAGES = 32


@dataclass(frozen=True)
class Pass:
    tokens: np.ndarray  # -1 - n stands for the token in row n of the draw that is under way
    rows: np.ndarray  # those that give logits
    layout: PagedLayout

    @classmethod
    def of(cls, spans: list[Span], wanted: list[int], virtual: int) -> Self:
        """With logits after the last `wanted` tokens of each span."""
        most_pages = power_of_two(max(len(span.sequence.pages) for span in spans), FEWEST_PAGES)
        pages = np.zeros((len(spans), most_pages), np.int64)  # few shapes
        for row, span in zip(pages, spans, strict=True):
            row[: len(span.sequence.pages)] = span.sequence.pages
        layout = PagedLayout.of([(span.start, span.end) for span in spans], pages)
        tokens = [token for span in spans for token in _tokens(span, virtual)]
        ends = zip(layout.starts[1:].tolist(), wanted, strict=True)
        rows = [row for end, count in ends for row in range(end - count, end)]
        return cls(np.array(tokens), np.array(rows or [0]), layout)

    @property
    def decodes(self) -> bool:
        """Whether each sequence has one token, and wants its logits."""
        return len(self.tokens) == len(self.rows) == len(self.layout.pages)

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        layout = self.layout
        return self.tokens, self.rows, layout.starts, layout.positions, layout.slots, layout.pages

    def padded(self, count: int) -> "Pass":
        """A decoding pass, filled up with sequences that are empty and write nothing."""

        def longer(array: np.ndarray, filler: int = 0) -> np.ndarray:
            missing = np.full((count - len(array), *array.shape[1:]), filler)
            return np.concatenate([array, missing])

        own, starts = self.layout, np.arange(count + 1).clip(max=len(self.tokens))
        layout = PagedLayout(
            starts, longer(own.positions), longer(own.slots, -1), longer(own.pages)
        )
        return Pass(longer(self.tokens), np.arange(count), layout)

    def become(self, other: "Pass") -> None:
        """In place, on the host and on the device."""
        for mine, theirs in zip(self.arrays, other.arrays, strict=True):
            mine[...] = theirs
        self.layout.uploads.renew()


def _tokens(span: Span, virtual: int) -> list[int]:
    sequence, known = span.sequence, virtual + len(span.sequence.token_ids)
    own = cached_tokens(sequence, min(span.start, known), min(span.end, known), virtual)
    unknown = span.guess if sequence.awaited is None else [-1 - sequence.awaited]
    return own + unknown[max(span.start - known, 0) : max(span.end - known, 0)]
