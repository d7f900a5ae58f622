"""One job at a time writes to a place. A lock goes with its process, however that ends."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from strop.errors import StropError, writing


class TakenError(StropError):
    """The place is another job's, so nothing may be recorded there."""


@contextmanager
def holding(descriptor: int, path: Path, option: str) -> Iterator[None]:
    """`option` is what the user changes to get another path."""
    with suppress(OSError):  # some network file systems have no locks
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TakenError(
                f"Another job is still writing {path}. Wait for it, or choose another {option}."
            ) from None
    try:
        yield
    finally:
        with suppress(OSError):  # closing would leave it to any forked child
            fcntl.flock(descriptor, fcntl.LOCK_UN)


@contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    try:
        with holding(descriptor, folder, "output_dir"):
            yield
    finally:
        os.close(descriptor)
