from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from strop.console import say
from strop.data.conversation import Conversation
from strop.errors import StropError
from strop.inference.rows import NumberedRow
from strop.options.engines import OutsideOptions
from strop.options.inference import JobOptions
from strop.runs.folder import Record

Line = tuple[int, Record]


class Predictor(ABC):
    """Making one loads no weights. They live only as long as `predict` runs."""

    ignored_options: frozenset[str] = frozenset()

    def __init__(self, options: JobOptions) -> None:
        self.options, self.sampling = options, options.sampling
        self.ignored_options |= {n for n in OutsideOptions.model_fields if not options.applies(n)}
        self._has_named_columns = False

    @abstractmethod
    def read(self, row: NumberedRow) -> Conversation: ...

    @abstractmethod
    def predict(self, rows: Iterator[NumberedRow]) -> Iterator[Line]:
        """A line for each row, in order. A row's own fault goes into its line."""

    def shown_columns(self, row: NumberedRow, read: Conversation) -> Iterable[Any]:
        """Those that the row's line holds in fields of its own."""
        names = row.spelling.known_names(row.cells).values()
        return [n for n in names if n not in read.unused or row.cells[n] is read.solution]

    def other_columns(self, row: NumberedRow, read: Conversation | None = None) -> Record:
        """Such as an id, by which users join results with their data."""
        with suppress(StropError):
            shown = set(self.shown_columns(row, read or Conversation([])))
            if others := {str(k): v for k, v in row.cells.items() if k not in shown}:
                if read and not self._has_named_columns:
                    self._has_named_columns = True
                    say(f"The model does not see these columns: {', '.join(others):.500}")
                return {"columns": others}
        return {}

    def failure(self, row: NumberedRow, cause: object) -> Record:
        return {"response": None, "error": f"{row.row.place}: {cause}"} | self.other_columns(row)


def too_long(tokens: int, limit: int) -> StropError:
    return StropError(f"too long: it has {tokens:,} tokens, and the limit is {limit:,}.")
