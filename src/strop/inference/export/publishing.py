"""Puts a finished export into its folder. Nothing that was there is deleted or overwritten."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from strop.console import say
from strop.errors import StropError, writing
from strop.runs.locking import locked_folder
from strop.runs.source import Source
from strop.runs.writer import sync_folder

# Whether a runtime would take a file for part of the model.
Claims = Callable[[Path], bool]
_ENTRY_POINTS = "config.json", "Modelfile"  # without these, half an export can't be loaded
_WORK = ".export-partial"
_DRAFT, _MOVES = f"{_WORK}/files", f"{_WORK}/moves.json"


def check_room(folder: Path, claims: Claims, source: Source, may_move: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise StropError(f"output_dir {folder} is a file.")
    if (folder / _WORK).exists():  # left by an export that was killed
        with locked_folder(folder), writing(folder):
            _clear_up(folder)
    if _in_the_way(folder, claims, set(), may_move) and any(
        Path(name).is_dir() and folder.samefile(name) for name in (source.base, source.name)
    ):
        raise StropError(f"{folder} holds the model to export. Choose another output_dir.")


@contextmanager
def publishing(folder: Path, claims: Claims, may_move: bool) -> Iterator[Path]:
    """A hidden folder to write to. Its files appear in `folder` only if the block succeeds."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        with locked_folder(folder), writing(folder):
            try:
                (folder / _DRAFT).mkdir(parents=True)
                yield folder / _DRAFT
                _move_in(folder, claims, may_move)
            finally:
                _clear_up(folder)
    finally:
        with suppress(OSError):
            for path in made:
                path.rmdir()  # only an empty one


@contextmanager
def syncing(draft: Path) -> Iterator[None]:
    """The disk catches up with what is written so far, while the block reads it."""
    with ThreadPoolExecutor(1) as thread:
        synced = thread.submit(sync_folder, draft)
        yield
        synced.result()


def _in_the_way(folder: Path, claims: Claims, names: set[str], may_move: bool) -> list[Path]:
    taken = [path for path in sorted(folder.glob("*")) if path.name in names or claims(path)]
    if taken and not may_move:
        raise StropError(
            f"{folder} already holds {taken[0].name}. Choose another output_dir, or set "
            "overwrite_output_dir to move the earlier files aside."
        )
    return taken


def _move_in(folder: Path, claims: Claims, may_move: bool) -> None:
    sync_folder(folder / _DRAFT)
    files = sorted((folder / _DRAFT).iterdir(), key=lambda path: path.name in _ENTRY_POINTS)
    taken = _in_the_way(folder, claims, {path.name for path in files}, may_move)
    taken.sort(key=lambda path: path.name not in _ENTRY_POINTS)
    aside = next(name for n in count(1) if not os.path.lexists(folder / (name := f"old-{n}")))
    plan = aside, [path.name for path in taken], [path.name for path in files]
    # Several files can't move at once, so the plan is kept until all have.
    (folder / _MOVES).write_text(json.dumps(plan))
    if taken:
        (folder / aside).mkdir()
    for origin, target in _moves(folder, *plan):
        origin.rename(target)
    (folder / _MOVES).unlink()
    if taken:
        say(f"Moved the earlier files to {folder / aside}")


def _moves(folder: Path, aside: str, old: list[str], new: list[str]) -> list[tuple[Path, Path]]:
    if any(name != Path(name).name or name == ".." for name in (aside, *old, *new)):
        raise StropError(f"{folder / _WORK} was not written by Strop. Move it away.")
    leaving = [(folder / name, folder / aside / name) for name in old]
    return leaving + [(folder / _DRAFT / name, folder / name) for name in new]


def _clear_up(folder: Path) -> None:
    """Takes back the moves of an export that did not finish, and removes its draft."""
    with suppress(FileNotFoundError, json.JSONDecodeError):  # then none is half done
        plan = json.loads((folder / _MOVES).read_bytes())
        for origin, target in reversed(_moves(folder, *plan)):
            if os.path.lexists(target) and not os.path.lexists(origin):
                target.rename(origin)
        with suppress(OSError):
            (folder / plan[0]).rmdir()
        (folder / _MOVES).unlink()
    shutil.rmtree(folder / _WORK, ignore_errors=True)
