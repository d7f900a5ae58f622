"""The rows of a job. They are read once and wait in a temporary file, so any number fit."""

import hashlib
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from strop.console import say
from strop.data.conversation import Conversation
from strop.data.layouts import Spelling, read_conversation
from strop.data.layouts.columns import check_found
from strop.data.reading import Row, find_origins, read_batches
from strop.data.shelf import Shelf, wrap
from strop.errors import StropError
from strop.options.inference import JobOptions


class NumberedRow(NamedTuple):
    number: int  # from 0, over all datasets
    row: Row
    spelling: Spelling

    @property
    def cells(self) -> dict[str, Any]:
        if self.row.flaw:
            raise StropError(self.row.flaw)
        return self.row.cells

    def read(self, stage: str) -> Conversation:
        """As training reads it."""
        try:
            conversation = read_conversation(self.cells, self.spelling, stage)
        except RecursionError:
            raise StropError("too deeply nested.") from None
        conversation.row, conversation.place = self.number, self.row.place
        return conversation


class Rows:
    def __init__(
        self,
        options: JobOptions,
        output: Path,
        only: Collection[int] | None = None,
        seed: int | None = None,
    ) -> None:
        """`output` is not read as data. `only` numbers the rows to take, and `seed` draws `#N`."""
        if options.dataset and options.val_dataset:
            say("Taking the rows of val_dataset, and not those of dataset.")
        reading = options.as_training("grpo")
        reading = reading if seed is None else reading.model_copy(update={"seed": seed})
        origins = find_origins(reading, bool(options.val_dataset), output)
        self.name = "rows" if origins[0].given else Path(origins[0].name).name.partition(".")[0]
        self._spellings = [origin.spelling for origin in origins]
        self._shelf = Shelf[tuple[int, Row, int]]()
        digest, columns = hashlib.sha256(), dict[str, None]()
        for batch in read_batches(origins, reading, []):
            taken = [(n, row) for n, row in batch.rows if only is None or n in only]
            self._shelf.extend([wrap((n, row, batch.origin)) for n, row in taken])
            content = [(n, row.cells, bool(row.flaw)) for n, row in taken]
            digest.update(f"{batch.spelling}{_stable_json(content)}".encode())
            columns |= dict.fromkeys(name for _, row in batch.rows for name in row.cells)
        check_found(options.columns, columns)
        self.fingerprint = digest.hexdigest()
        self.columns = list(columns) + [new for new in options.columns.values() if new]
        self._chosen: range | list[int] = range(len(self._shelf))
        if (size := options.val_dataset_sample) and size < len(self._shelf):
            drawn = np.random.default_rng(options.seed).choice(len(self._shelf), size, False)
            self._chosen = sorted(drawn.tolist())

    def __len__(self) -> int:
        return len(self._chosen)

    def __getitem__(self, index: int) -> NumberedRow:
        number, row, origin = self._shelf[self._chosen[index]]
        return NumberedRow(number, row, self._spellings[origin])

    def __iter__(self) -> Iterator[NumberedRow]:
        return map(self.__getitem__, range(len(self)))


def _stable_json(content: Any) -> str:
    """The same in any process: an object from Python counts by its text, without its address."""
    try:
        return json.dumps(
            content, skipkeys=True, default=lambda value: str(value).partition(" at 0x")[0]
        )
    except (RecursionError, ValueError):
        raise StropError("A row is too deeply nested, or holds itself.") from None
