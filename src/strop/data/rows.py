"""Reads rows from files, as they were written."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from strop.errors import StropError


class Row(NamedTuple):
    place: str  # for messages: the file and line
    cells: dict[str, Any]


def read_rows(sources: Sequence[str | dict[str, Any]]) -> Iterator[Row]:
    """Each source is a file, or a row given in Python."""
    for index, source in enumerate(sources):
        if isinstance(source, str):
            yield from _read_json_lines(Path(source))
        else:
            yield Row(f"row {index}", source)


def _read_json_lines(path: Path) -> Iterator[Row]:
    empty = True
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, start=1):
                if line.strip():
                    place, empty = f"{path}, line {number}", False
                    yield Row(place, _parse(line, place))
    except OSError as error:
        raise StropError(f"Can't read the dataset {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise StropError(f"{path} is not UTF-8 text. Save it as JSON Lines in UTF-8.") from None
    if empty:
        raise StropError(f"The dataset {path} has no rows.")


def _parse(line: str, place: str) -> dict[str, Any]:
    expected = "Each line should hold one JSON object."
    try:
        cells = json.loads(line)
    except json.JSONDecodeError as error:
        raise StropError(f"{place}: {error.msg} at column {error.pos + 1}. {expected}") from None
    except (RecursionError, ValueError):
        raise StropError(f"{place}: too deeply nested, or a number is too long.") from None
    if not isinstance(cells, dict):
        raise StropError(f"{place}: found a {type(cells).__name__}. {expected}")
    return cells
