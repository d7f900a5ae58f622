"""Finds data files, and reads each by its suffix."""

import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from strop.console import say
from strop.data.layouts import Spelling
from strop.data.reading.csv_rows import read_csv
from strop.data.reading.json_rows import read_json
from strop.data.reading.lines import numbered_lines
from strop.data.reading.parquet_rows import read_parquet
from strop.data.reading.row import Row
from strop.errors import StropError, first_line
from strop.paths import is_file

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt")
CATALOG = "dataset_info.json"
_SPLITS = {"training": "train", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "dev", "eval"), "validation"
)


def kind_of(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, spelling: Spelling, name: str | None = None) -> Iterator[Row]:
    """`name` is what messages call the file, and decides its kind."""
    name = name or str(path)
    kind = kind_of(name)
    if kind and kind not in SUFFIXES:
        raise StropError(f"Can't read {name}: save it as one of {', '.join(SUFFIXES)}.")
    try:
        if kind == ".parquet":
            yield from read_parquet(path, name)
            return
        opener = gzip.open if name.lower().endswith(".gz") else open
        with opener(path, "rt", encoding="utf-8-sig") as file:
            if kind in (".csv", ".tsv"):
                yield from read_csv(file, name, spelling)
            elif kind == ".txt":
                for number, line in numbered_lines(file, name):
                    if not line.isspace():
                        yield Row(f"{name}, line {number}", {"text": line.removesuffix("\n")})
            else:
                yield from read_json(file, name, is_lines=kind != ".json")
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 30, 0) : error.end + 10]
        raise StropError(f"{name} is not UTF-8 text, near {near!r}. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise StropError(f"Can't read the dataset {name}: {cause}.") from None


def is_output(file: Path, dataset: Path, output: Path | None) -> bool:
    """Whether a job's own results lie among the files of the folder or glob that it reads."""
    if not output or dataset.resolve().is_relative_to(output.resolve()):
        return False
    return file.resolve().is_relative_to(output.resolve())


def files_in(
    folder: Path, split: str | None, default_split: str, output: Path | None = None
) -> list[Path]:
    """A folder's data files. If their names tell splits apart, only one split's."""
    parts = {path: path.relative_to(folder).parts for path in sorted(folder.rglob("*"))}
    visible = [p for p in parts if not any(n.startswith(".") for n in parts[p]) and is_file(p)]
    visible = [path for path in visible if not is_output(path, folder, output)]
    if any(path.suffix == ".arrow" for path in visible):
        raise StropError(f"{folder} holds Arrow files. Save the dataset with `to_parquet` instead.")
    files = [path for path in visible if kind_of(path.name) in SUFFIXES and path.name != CATALOG]
    files = [path for path in files if kind_of(path.name) != ".txt"] or files  # notes, licences
    words = {
        path: set(map(_split_name, re.split(r"[\W_\d]+", "/".join(parts[path])))) for path in files
    }
    splits = {"train", "validation", "test"}
    wanted = _split_name(split or default_split)
    if split or len({frozenset(words[path] & splits) for path in files}) > 1:
        # A file that names no split is for training.
        files = [
            p for p in files if wanted in words[p] | ({"train"} if not words[p] & splits else set())
        ]
        if not files:
            raise StropError(f"{folder} has no files of the split '{wanted}'. Add @ and another.")
    if not files:
        raise StropError(f"The folder {folder} has no files of the kinds {', '.join(SUFFIXES)}.")
    for verb, paths in ("Reading", files), ("Not reading", sorted({*visible} - {*files})):
        if names := [str(path.relative_to(folder)) for path in paths]:
            say(f"{verb} from {folder}: {', '.join(names[:8])}{', ...' * (len(names) > 8)}")
    return files


def _split_name(word: str) -> str:
    word = re.sub("(?<=...)(set|data)$", "", word.lower())
    return _SPLITS.get(word, word)
