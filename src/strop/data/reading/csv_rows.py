"""CSV and TSV. Cells stay text. The header is the first line that names a column Strop can use."""

import csv
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import TextIO

from strop.console import say
from strop.data.layouts.columns import STARTS, Spelling
from strop.data.layouts.fields import TextRow
from strop.data.reading.lines import numbered_lines, too_large
from strop.data.reading.row import Row
from strop.errors import StropError, located
from strop.limits import MOST_ROW_CHARACTERS

DELIMITERS = ",;\t|"
MOST_TITLE_LINES = 20


def read_csv(file: TextIO, name: str, spelling: Spelling) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    rest = (line for _, line in numbered_lines(file, name))
    head = list(islice(rest, MOST_TITLE_LINES + 1))
    if not "".join(head).strip():
        return
    with located(name):
        above, delimiter = _find_header(head, spelling)
    if skipped := " ".join("".join(head[:above]).split()):
        say(f"{name}: the header is on line {above + 1}. Skipped above it: {skipped:.200}")
    spaced = f"{delimiter} " in head[above]  # whoever types "a, b" here does so below too
    size = 0

    def lines() -> Iterator[str]:
        nonlocal size
        for line in chain(head[above:], rest):
            if (size := size + len(line)) > MOST_ROW_CHARACTERS:  # a row may have many lines
                raise too_large(place, "that its quotation marks are closed")
            yield line.removeprefix("\ufeff")  # each of several joined files may start with one

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    while True:
        place, size = f"{name}, line {above + reader.line_num + 1}", 0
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
    best, found = (0, 0), None
    for number, line in enumerate(lines):
        for mark in DELIMITERS:
            names = _filled_cells(line, mark)
            known = spelling.known_names(dict.fromkeys(names))
            # Under lines as wide as itself, this is more likely a row that holds such words.
            as_wide = sum(len(_filled_cells(above, mark)) >= len(names) for above in lines[:number])
            is_header = known.keys() & STARTS and as_wide <= (len(known) > 1 or len(names) == 1)
            is_better = (len(known), len(names)) > best and (
                not found or found[0] == number or len(known) > 1
            )
            if is_header and is_better:
                best, found = (len(known), len(names)), (number, mark)
    if not found:
        widest = max(
            (_filled_cells(line, mark) for line in lines[:3] for mark in DELIMITERS), key=len
        )
        raise StropError(
            "expected a header with a column such as 'prompt', 'instruction' or 'text', but found "
            f"{', '.join(map(repr, widest)):.200}. `columns` can rename them."
        )
    return found


def _filled_cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell for cell in cells if cell.strip()]


def _header(cells: list[str], place: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise StropError(f"{place}: the header has the column '{twice[0]}' twice.")
    return names


def _row(header: list[str], cells: list[str], place: str, delimiter: str) -> Row:
    width = max(number for number, name in enumerate(header, start=1) if name)
    if len(cells) < width or "".join(cells[width:]).strip():
        flaw = f"it has {len(cells)} cells, and the header {width}."
        return Row(
            place, {}, f"{flaw} Put a cell that holds {delimiter!r} or a new line in quotes."
        )
    return Row(
        place, TextRow((name, cell) for name, cell in zip(header, cells, strict=False) if name)
    )
