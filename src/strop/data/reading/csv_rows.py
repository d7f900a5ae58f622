"""CSV and TSV. Cells stay text. The header is the first line that names a column Strop can use."""

import csv
from collections.abc import Iterator
from itertools import chain, islice
from typing import TextIO

from strop.data.layouts.columns import STARTS, Spelling
from strop.data.reading.row import Row
from strop.errors import StropError, located

DELIMITERS = ",;\t|"
MOST_TITLE_LINES = 20


def read_csv(file: TextIO, name: str, spelling: Spelling) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    head = list(islice(file, MOST_TITLE_LINES + 1))
    if not "".join(head).strip():
        return
    with located(name):
        above, delimiter = _find_header(head, spelling)
    spaced = f"{delimiter} " in head[above]  # whoever types "a, b" here does so below too
    lines = chain(head[above:], file)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    while True:
        place = f"{name}, line {above + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise StropError(
                f"{place}: a quotation mark is not closed at the end of its cell ({error}). "
                'Put such a cell in quotes, and write each " in it as "".'
            ) from None
        if not header:
            header = _header(cells, place)
        elif "".join(cells).strip() and [cell.strip() for cell in cells] != header:
            yield _row(header, cells, place, delimiter)


def _find_header(lines: list[str], spelling: Spelling) -> tuple[int, str]:
    """How many lines are above the header, and its delimiter."""
    widest: list[str] = []
    for number, line in enumerate(lines):
        splits = {
            mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])
            for mark in DELIMITERS
        }
        known = {mark: spelling.known_names(dict.fromkeys(splits[mark])) for mark in splits}
        mark = max(splits, key=lambda mark: (len(known[mark]), len(splits[mark])))
        # One such word, under a line that is as wide, is more likely a cell.
        is_sure = len(known[mark]) > 1 or len(splits[mark]) > len(widest) or len(widest) < 2
        if known[mark].keys() & STARTS and is_sure:
            return number, mark
        widest = max(widest, [cell for cell in splits[mark] if cell.strip()], key=len)
    raise StropError(
        "expected a header with a column such as 'prompt', 'instruction' or 'text', but found "
        f"{', '.join(map(repr, widest)):.200}. `columns` can rename them."
    )


def _header(cells: list[str], place: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise StropError(f"{place}: the header has the column '{twice[0]}' twice.")
    return names


def _row(header: list[str], cells: list[str], place: str, delimiter: str) -> Row:
    width = max(number for number, name in enumerate(header, start=1) if name)
    if "".join(cells[width:]).strip():
        flaw = f"it has {len(cells)} cells, and the header {width}."
        return Row(place, {}, f"{flaw} Put a cell that holds {delimiter!r} in quotes.")
    cells += [""] * (len(header) - len(cells))
    return Row(place, {name: cell for name, cell in zip(header, cells, strict=False) if name})
