"""JSON Lines and JSON lists, told apart by their content. Neither is held in memory whole."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, TextIO

from strop.data.reading.lines import numbered_lines, too_large
from strop.data.reading.row import Row
from strop.errors import StropError
from strop.limits import MOST_ROW_CHARACTERS, TOO_DEEP, is_too_deep

BLOCK = 2**20
_DECODER = json.JSONDecoder(strict=False)  # a tab that was typed into a string is a tab
_BETWEEN = re.compile(r"[\s,]*")
_SPREAD = re.compile(r"\s*(\[|\{[^}\n]*\n)")  # a list, or an object that goes on in the next line
_UNREADABLE = f"a number is too long, or the row is {TOO_DEEP}."
_UNCLOSED = "that the rows are not all inside one object"


def read_json(file: TextIO, name: str, is_lines: bool) -> Iterator[Row]:
    head = file.read(BLOCK)
    spread = _SPREAD.match(head)
    if spread and (not is_lines or spread[1].strip() in "[{"):
        yield from _Values(file, head, name).rows()
        return
    *whole, begun = head.split("\n")
    rest = numbered_lines(file, name, len(whole) + 1, begun)
    for number, line in chain(enumerate(whole, start=1), rest):
        if line and not line.isspace():
            yield _line(line, f"{name}, line {number}")


def _line(line: str, place: str) -> Row:
    try:
        return _row(_DECODER.decode(line.rstrip()), line, place)
    except json.JSONDecodeError as error:
        return Row(place, {}, f"{_complaint(error)}. Each line should hold one JSON object.")
    except (RecursionError, ValueError):
        return Row(place, {}, _UNREADABLE)


def _row(value: Any, text: str, place: str) -> Row:
    if is_too_deep(value, text):
        return Row(place, {}, f"{TOO_DEEP}.")
    if isinstance(value, dict):
        return Row(place, value)
    return Row(place, {}, f"a row should be a JSON object, not {value!r:.60}.")


def _complaint(error: json.JSONDecodeError) -> str:
    near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
    return f"not valid JSON ({error.msg.removesuffix(' at')}) near {near!r}"


class _Values:
    """The items of a list, or objects one after another, each on any number of lines."""

    def __init__(self, file: TextIO, text: str, name: str) -> None:
        self.file, self.text, self.name = file, text, name
        self.position, self.line = 0, 1

    def rows(self) -> Iterator[Row]:
        in_list, count, last_line = False, 0, 0
        while character := self._next_character():
            if character == ("]" if in_list else "["):
                in_list = not in_list
                self._advance(self.position + 1)
                continue
            count += 1
            place = f"{self.name}, line {self.line}"
            place += f", item {count}" if self.line == last_line else ""
            last_line = self.line
            yield _row(*self._value(place), place)
        if in_list:
            raise StropError(f"{self.name}, line {self.line}: the file ends before its list does.")

    def _next_character(self) -> str:
        while True:
            self._advance(_BETWEEN.match(self.text, self.position).end())  # type: ignore[union-attr]
            if self.position < len(self.text) or not self._read_more():
                return self.text[self.position : self.position + 1]

    def _value(self, place: str) -> tuple[Any, str]:
        """With the text that it was read from."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                may_go_on = "Unterminated" in error.msg or error.pos > len(self.text) - 16
                if may_go_on and len(self.text) - self.position > MOST_ROW_CHARACTERS:
                    raise too_large(place, _UNCLOSED) from None
                if may_go_on and self._read_more():
                    continue
                self._advance(error.pos)
                raise StropError(f"{self.name}, line {self.line}: {_complaint(error)}.") from None
            except (RecursionError, ValueError):
                raise StropError(f"{self.name}, line {self.line}: {_UNREADABLE}") from None
            if len(text := self.text[self.position : end]) > MOST_ROW_CHARACTERS:
                raise too_large(place, _UNCLOSED)
            self._advance(end)
            return value, text

    def _advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        held = len(self.text) - self.position
        if more := self.file.read(max(BLOCK, min(held, MOST_ROW_CHARACTERS - held))):
            self.text, self.position = self.text[self.position :] + more, 0
        return bool(more)
