"""Metrics as arrays, which is quick enough to watch a run of any length."""

from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow
from pyarrow import json as arrow_json

from strop.errors import StropError, first_line

Series = dict[str, np.ndarray]


def read_series(path: Path, names: tuple[str, ...]) -> Series:
    """`step` and each of `names`, with NaN where a line lacks it."""
    try:
        facts = path.stat()
        return _read(path, ("step", *names), facts.st_size, facts.st_mtime_ns)
    except FileNotFoundError:
        return {name: np.empty(0) for name in ("step", *names)}
    except (OSError, pyarrow.ArrowException) as error:
        raise StropError(f"Can't read {path}: {first_line(error)}") from None


@lru_cache(maxsize=32)
def _read(path: Path, names: tuple[str, ...], size: int, changed: int) -> Series:
    content = path.read_bytes()
    if not (end := content.rfind(b"\n") + 1):  # what follows it is still being written
        return {name: np.empty(0) for name in names}
    schema = pyarrow.schema((name, pyarrow.float64()) for name in names)
    table = arrow_json.read_json(
        pyarrow.BufferReader(pyarrow.py_buffer(content)[:end]),
        parse_options=arrow_json.ParseOptions(schema, unexpected_field_behavior="ignore"),
    )
    return {name: table[name].to_numpy() for name in names}


def thinned(steps: np.ndarray, values: np.ndarray, most: int) -> tuple[np.ndarray, ...]:
    """For up to `most` stretches of steps: the middle, and the mean, lowest and highest value."""
    starts = np.unique(np.linspace(0, len(steps), most, endpoint=False).astype(int))
    counts = np.diff(starts, append=len(steps))
    means = (np.add.reduceat(array, starts) / counts for array in (steps, values))
    return *means, np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
