"""Parquet. Its footer has the size of each group of rows, but not of single rows."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from strop.data.reading.lines import too_large
from strop.data.reading.row import Row
from strop.errors import StropError, first_line
from strop.limits import MOST_ROW_CHARACTERS
from strop.options.base import TableRow

BATCH_ROWS = 256
_HINT = "that no column holds images or other files"


def read_parquet(path: Path, name: str) -> Iterator[Row]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        # With a buffer, it reads a page at a time, and not all of a group's column.
        with ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            number = 0
            for batch in file.iter_batches(_batch_rows(file.metadata, name), use_threads=False):
                for index in range(len(batch)) if batch.nbytes > MOST_ROW_CHARACTERS else ():
                    if batch.slice(index, 1).nbytes > MOST_ROW_CHARACTERS:
                        raise too_large(f"{name}, row {number + index}", _HINT)
                for cells in batch.to_pylist(maps_as_pydicts="strict"):
                    yield Row(f"{name}, row {number}", TableRow(cells))
                    number += 1
    except pyarrow.ArrowException as error:
        raise StropError(f"Can't read the dataset {name}: {first_line(error)}") from None


def _batch_rows(footer: Any, name: str) -> int:
    """As many as make up the limit for one. A group whose mean row is over it is not read."""
    first, largest = 0, 1
    for group in map(footer.row_group, range(footer.num_row_groups)):
        largest = max(largest, group.total_byte_size // max(group.num_rows, 1))
        if largest > MOST_ROW_CHARACTERS:
            raise too_large(f"{name}, in rows {first} to {first + group.num_rows - 1}", _HINT)
        first += group.num_rows
    return min(BATCH_ROWS, MOST_ROW_CHARACTERS // largest)
