"""The rows that a job takes from its datasets, numbered over all of them."""

import sys
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from strop.data.layouts import Spelling
from strop.data.reading.origins import Origin
from strop.data.reading.row import Row
from strop.errors import StropError
from strop.options import DataOptions

BATCH_ROWS = 256


class RowBatch(NamedTuple):
    origin: int
    spelling: Spelling
    rows: list[tuple[int, Row]]  # with their numbers


def read_batches(
    origins: list[Origin], options: DataOptions, repeats: list[float]
) -> Iterator[RowBatch]:
    """`repeats` gets how many times over each dataset was asked for."""
    most = min(options.max_samples or sys.maxsize, sys.maxsize)  # `islice` takes no more
    first = 0  # the number of a dataset's first row
    for index, origin in enumerate(origins):
        chosen, total = None, 0
        if origin.count:
            total = sum(1 for _ in islice(origin.rows(), most))
            random = np.random.default_rng([options.seed, index])
            chosen = random.permutation(total) < origin.count
        repeats.append(max(origin.count / total, 1) if origin.count and total else 1)
        numbered = enumerate(islice(origin.rows(), most), start=first)
        rows = (pair for pair in numbered if chosen is None or chosen[pair[0] - first])
        while batch := list(islice(rows, BATCH_ROWS)):
            total = max(total, batch[-1][0] - first + 1)
            yield RowBatch(index, origin.spelling, batch)
        if not total:
            raise StropError(f"The dataset {origin.name} has no rows.")
        first += total
