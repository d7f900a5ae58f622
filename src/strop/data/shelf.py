"""A list that is kept in a temporary file, so that its length costs no memory."""

import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterator
from typing import Any

from strop.errors import StropError


def wrap[Item](item: Item) -> bytes | Item:
    """Rows from Python may hold what can't be pickled, such as a function. That stays as it is."""
    try:
        return pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError, RecursionError):
        return item


def unwrap(wrapped: Any) -> Any:
    return pickle.loads(wrapped) if isinstance(wrapped, bytes) else wrapped


class Shelf[Item]:
    """The file has no name, so only this process writes it, and it goes with the process."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])
        self._in_memory: dict[int, Item] = {}

    def extend(self, wrapped: list[bytes | Item]) -> None:
        self._file.seek(self._offsets[-1])
        for item in wrapped:
            if not isinstance(item, bytes):
                self._in_memory[len(self)] = item
            self._offsets.append(self._offsets[-1] + (len(item) if isinstance(item, bytes) else 0))
        pending = b"".join(item for item in wrapped if isinstance(item, bytes))
        try:
            while pending:
                pending = pending[self._file.write(pending) :]
        except OSError as error:
            raise StropError(
                f"Can't keep the prepared rows in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with more room."
            ) from None

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Item:
        if index in self._in_memory:
            return self._in_memory[index]
        self._file.seek(self._offsets[index])
        return pickle.loads(self._file.read(self._offsets[index + 1] - self._offsets[index]))

    def __iter__(self) -> Iterator[Item]:
        return map(self.__getitem__, range(len(self)))
