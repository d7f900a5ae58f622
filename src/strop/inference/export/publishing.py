"""Puts a finished export into its folder. Nothing that was there is deleted or overwritten."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import mkdtemp

from safetensors import SafetensorError

from strop.console import say
from strop.errors import StropError, first_line
from strop.runs.source import Source

# Whether a runtime would take a file for part of the model.
Claims = Callable[[Path], bool]
_ENTRY_POINTS = "config.json", "Modelfile"  # without these, half an export can't be loaded


def check_room(folder: Path, claims: Claims, source: Source, may_move: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise StropError(f"output_dir {folder} is a file.")
    if _in_the_way(folder, claims, set(), may_move) and any(
        Path(name).is_dir() and folder.samefile(name) for name in (source.base, source.name)
    ):
        raise StropError(f"{folder} holds the model to export. Choose another output_dir.")


@contextmanager
def publishing(folder: Path, claims: Claims, may_move: bool) -> Iterator[Path]:
    """A hidden folder to write to. Its files appear in `folder` only if the block succeeds."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    draft = None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        draft = Path(mkdtemp(prefix=".export-", dir=folder))
        yield draft
        _move_in(draft, folder, claims, may_move)
    except (OSError, SafetensorError) as error:
        raise StropError(f"Can't write to {folder}: {first_line(error)}") from error
    finally:
        if draft:
            shutil.rmtree(draft, ignore_errors=True)
        with suppress(OSError):
            for path in made:
                path.rmdir()  # only an empty one


def _in_the_way(folder: Path, claims: Claims, names: set[str], may_move: bool) -> list[Path]:
    taken = [path for path in sorted(folder.glob("*")) if path.name in names or claims(path)]
    if taken and not may_move:
        raise StropError(
            f"{folder} already holds {taken[0].name}. Choose another output_dir, or set "
            "overwrite_output_dir to move the earlier files aside."
        )
    return taken


def _move_in(draft: Path, folder: Path, claims: Claims, may_move: bool) -> None:
    files = sorted(draft.iterdir(), key=lambda path: path.name in _ENTRY_POINTS)
    for path in filter(Path.is_file, files):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    taken = _in_the_way(folder, claims, {path.name for path in files}, may_move)
    aside = next(path for n in count(1) if not os.path.lexists(path := folder / f"old-{n}"))
    if taken:
        aside.mkdir()
    moves = [(p, aside / p.name) for p in taken] + [(p, folder / p.name) for p in files]
    done: list[tuple[Path, Path]] = []
    try:
        for origin, target in moves:
            done.append((origin, origin.rename(target)))
    except BaseException:
        for origin, target in reversed(done):
            target.rename(origin)
        raise
    if taken:
        say(f"Moved the earlier files to {aside}")
