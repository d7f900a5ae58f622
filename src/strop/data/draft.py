"""A sample while it is being prepared: it still knows where its answers are."""

from array import array
from typing import NamedTuple

type TokenIds = array[int]  # of int32


class Terminator(NamedTuple):
    """The token with which the model ends a turn."""

    token: int | None
    is_rendered: bool  # if not, the template leaves it out, or counts it to the next turn


class Span(NamedTuple):
    start: int
    end: int
    is_answer: bool = True
    has_loss: bool = True


class Draft(NamedTuple):
    token_ids: TokenIds
    spans: list[Span]  # in order
    preferred: bool | None = None

    @property
    def trained(self) -> list[tuple[int, int]]:
        return [(span.start, span.end) for span in self.spans if span.has_loss]

    @property
    def trains_an_answer(self) -> bool:
        return any(span.is_answer and span.has_loss for span in self.spans)
