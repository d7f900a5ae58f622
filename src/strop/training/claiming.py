"""Gives a run its folder. The first rank writes it, and all must be able to read it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from strop.errors import StropError
from strop.ranks import Ranks
from strop.runs.folder import STATUS
from strop.runs.locking import locked_folder
from strop.runs.replacing import move_aside
from strop.runs.writer import NullWriter, RunWriter


@contextmanager
def claim_folder(
    folder: Path, resumes: bool, overwrites: bool, ranks: Ranks
) -> Iterator[RunWriter]:
    """The folder was checked before the rows were read, and another job may have come since."""
    writer: RunWriter = NullWriter(folder.resolve())

    def claim() -> None:
        nonlocal writer
        if overwrites and not resumes:
            with locked_folder(writer.path):
                move_aside(folder)
        lock.enter_context(locked_folder(writer.path))
        writer = RunWriter(writer.path, resumes)

    with ExitStack() as lock:
        ranks.first(claim)
        with writer:
            yield writer


def check_shared(writer: RunWriter, fingerprint: str, ranks: Ranks) -> None:
    # A listing, since a network file system may remember that the file was missing.
    if not all(ranks.gather(any(path.name == STATUS for path in writer.path.glob("*")))):
        raise StropError(f"Not all machines see {writer.path}. Put it on a shared file system.")
    if len(set(ranks.gather(fingerprint))) > 1:
        raise StropError("The ranks have read different rows. Give all of them the same dataset.")
