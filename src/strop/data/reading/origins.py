"""What each item of `dataset` points at: files, a hub dataset, or rows given in Python."""

import glob
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from strop.data.layouts.columns import Spelling, check_renames
from strop.data.reading.catalog import check_entry, read_catalog
from strop.data.reading.files import CATALOG, SUFFIXES, files_in, is_output, kind_of, read_file
from strop.data.reading.hub import read_hub
from strop.data.reading.row import Row
from strop.errors import StropError, suggestion
from strop.options import DataOptions
from strop.paths import exists, is_file

_HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([^@]+))?(?:@(.+))?")


@dataclass(frozen=True)
class Origin:
    name: str  # finds the same rows from any working folder
    rows: Callable[[], Iterator[Row]]
    spelling: Spelling
    count: int | None = None  # the rows that an epoch takes from it, if not all
    paths: Sequence[Path] = ()
    given: Sequence[dict[str, Any]] = ()  # rows from Python


def find_origins(
    options: DataOptions, held_out: bool = False, output: Path | None = None
) -> list[Origin]:
    """It touches no network and reads no rows, so a wrong name is reported at once."""
    check_renames(options.columns)
    spelling, origins = Spelling(options.columns), []
    items = options.val_dataset if held_out else options.dataset
    for is_text, run in groupby(enumerate(items), key=lambda item: isinstance(item[1], str)):
        numbered: list[Any] = list(run)
        if is_text:
            split = "validation" if held_out else "train"
            origins += [_named(text, options, spelling, split, output) for _, text in numbered]
        else:
            given = [cells for _, cells in numbered]
            rows = partial(_given_rows, given, numbered[0][0])
            origins.append(Origin("the rows given in Python", rows, spelling, given=given))
    return origins


def _named(
    text: str, options: DataOptions, spelling: Spelling, default_split: str, output: Path | None
) -> Origin:
    name, mark, count = text.rpartition("#")
    if mark and count.isdecimal() and not Path(text).exists():
        if not int(count):
            raise StropError(f"{text} asks for no rows.")
        origin = _named(name, options, spelling, default_split, output)
        return replace(origin, name=f"{origin.name}#{count}", count=int(count))
    catalog = read_catalog(Path(options.dataset_dir)) if options.dataset_dir else {}
    if text in catalog:
        return _from_catalog(text, catalog[text], options, output)
    for start in filter(None, (options.dataset_dir, ".")):
        if found := _local(Path(start, text), spelling, default_split, output):
            return found
    hub = _HUB_NAME.fullmatch(text)
    if hub and kind_of(hub[1]) not in SUFFIXES and not Path(hub[1]).parent.is_dir():
        rows = partial(read_hub, hub[1], hub[2], hub[3] or default_split, None, spelling)
        return Origin(text, rows, spelling)
    neighbours = [str(path) for path in Path(text).parent.glob("*")]
    listed = (
        f", and it is not in {Path(options.dataset_dir, CATALOG)}" if options.dataset_dir else ""
    )
    raise StropError(
        f"Can't read the dataset {text}: there is no such file{listed}."
        + suggestion(text, [*catalog, *neighbours])
    )


def _from_catalog(name: str, written: Any, options: DataOptions, output: Path | None) -> Origin:
    entry = check_entry(name, written, options.stage)
    spelling = replace(entry.spelling, renames={**entry.spelling.renames, **options.columns})
    if entry.hf_hub_url:
        rows = partial(
            read_hub, entry.hf_hub_url, entry.subset, entry.split, entry.folder, spelling
        )
        return Origin(name, rows, spelling, entry.num_samples)
    path = Path(options.dataset_dir or "", entry.file_name or "")
    if not (origin := _local(path, spelling, entry.split, output)):
        raise StropError(f"The dataset '{name}' is the file {path}, which does not exist.")
    return replace(origin, name=name, count=entry.num_samples)


def _local(
    path: Path, spelling: Spelling, default_split: str, output: Path | None
) -> Origin | None:
    folder, mark, split = str(path).rpartition("@")
    if exists(path):
        paths = files_in(path, None, default_split, output) if path.is_dir() else [path]
    elif mark and folder and Path(folder).is_dir():
        paths = files_in(Path(folder), split, default_split, output)
    else:
        matches = map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207
        paths = [match for match in matches if is_file(match) and match.name != CATALOG]
        paths = [match for match in paths if not is_output(match, path, output)]
    rows = partial(_file_rows, paths, spelling)
    return Origin(str(path.absolute()), rows, spelling, paths=paths) if paths else None


def _file_rows(paths: list[Path], spelling: Spelling) -> Iterator[Row]:
    for path in paths:
        yield from read_file(path, spelling)


def _given_rows(given: list[dict[str, Any]], first: int) -> Iterator[Row]:
    return (Row(f"row {number}", cells) for number, cells in enumerate(given, start=first))
