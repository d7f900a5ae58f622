"""Lines of text, of which none is read beyond the limit for a row."""

from collections.abc import Iterator
from typing import TextIO

from strop.errors import StropError
from strop.limits import MOST_ROW_CHARACTERS


def numbered_lines(
    file: TextIO, name: str, number: int = 1, begun: str = ""
) -> Iterator[tuple[int, str]]:
    """`begun` is what has been read of the line with this `number`."""
    while line := begun + file.readline(MOST_ROW_CHARACTERS + 1):
        if len(line) > MOST_ROW_CHARACTERS:
            raise too_large(f"{name}, line {number}")
        yield number, line
        number, begun = number + 1, ""


def too_large(place: str, hint: str = "that each row has a line of its own") -> StropError:
    """It stops the reading even with `skip_bad_rows`, since the row may never end."""
    return StropError(
        f"{place}: the row is over the limit of {MOST_ROW_CHARACTERS:,} characters. "
        f"Split it, or check {hint}."
    )
