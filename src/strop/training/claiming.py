"""Gives a run its folder. The first rank writes it, and all must be able to read it."""

from pathlib import Path

from strop.errors import StropError
from strop.ranks import Ranks
from strop.runs.folder import STATUS, Onlooker, RunWriter
from strop.runs.replacing import move_aside


def claim_folder(folder: Path, resumes: bool, overwrites: bool, ranks: Ranks) -> RunWriter:
    writer: RunWriter = Onlooker(folder.resolve())

    def claim() -> None:
        nonlocal writer
        if overwrites and not resumes:
            move_aside(folder)
        writer = RunWriter(folder.resolve(), resumes)

    ranks.first(claim)
    return writer


def check_shared(writer: RunWriter, fingerprint: str, ranks: Ranks) -> None:
    # A listing, since a network file system may remember that the file was missing.
    if not all(ranks.gather(any(path.name == STATUS for path in writer.path.glob("*")))):
        raise StropError(f"Not all machines see {writer.path}. Put it on a shared file system.")
    if len(set(ranks.gather(fingerprint))) > 1:
        raise StropError("The ranks have read different rows. Give all of them the same dataset.")
