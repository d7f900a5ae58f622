from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

from strop.data.conversation import Conversation
from strop.errors import StropError
from strop.inference.rows import NumberedRow
from strop.options.inference import JobOptions
from strop.runs.folder import Record

Item = TypeVar("Item")
Line = tuple[int, Record]


class Predictor(ABC):
    """Making one loads no weights. They live only as long as `predict` runs."""

    def __init__(self, options: JobOptions) -> None:
        self.options, self.sampling = options, options.sampling

    @abstractmethod
    def read(self, row: NumberedRow) -> Conversation: ...

    @abstractmethod
    def predict(self, rows: Iterator[NumberedRow]) -> Iterator[Line]:
        """A line for each row, in order. A row's own fault goes into its line."""

    def known_columns(self, row: NumberedRow) -> Iterable[Any]:
        return row.spelling.known_names(row.cells).values()

    def other_columns(self, row: NumberedRow) -> Record:
        """Such as an id, by which users join results with their data."""
        with suppress(StropError):
            known = set(self.known_columns(row))
            if others := {str(k): v for k, v in row.cells.items() if k not in known}:
                return {"columns": others}
        return {}

    def failure(self, row: NumberedRow, cause: object) -> Record:
        return {"response": None, "error": f"{row.row.place}: {cause}"} | self.other_columns(row)


def too_long(tokens: int, limit: int) -> StropError:
    return StropError(f"too long: it has {tokens:,} tokens, and the limit is {limit:,}.")


def chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk
