"""A job's result file. Each line names its job, so the file alone says who may go on with it."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

from strop.errors import StropError, writing
from strop.inference.measures import Measure
from strop.limits import MOST_ROW_CHARACTERS
from strop.runs.folder import Record, json_line
from strop.runs.locking import holding

REPORT, SCORES, CHANGED = "report.json", "scores.jsonl", "changed.jsonl"  # an evaluation's


class JobId(NamedTuple):
    """Hashes of all that decides the results."""

    model: str
    data: str
    options: str

    def __str__(self) -> str:
        return "-".join(self)


@dataclass(frozen=True)
class Results:
    """A finished result file. Iterating over it reads its lines."""

    path: Path
    rows: int
    errors: int  # rows with an `error` in their line, or in one of their samples
    metrics: dict[str, Measure] = field(default_factory=dict)

    def __fspath__(self) -> str:
        return str(self.path)

    def __len__(self) -> int:
        return self.rows

    def __iter__(self) -> Iterator[Record]:
        return read_lines(self.path)


def read_lines(path: Path) -> Iterator[Record]:
    with path.open("rb") as file:
        yield from map(json.loads, file)


class ResultWriter:
    def __init__(self, path: Path, job: JobId, option: str, batch_size: int) -> None:
        """`option` is what the user changes to get another path."""
        self._path, self._job, self._option, self._batch_size = path, job, option, batch_size
        self._waiting: list[str] = []
        self.rows = self.errors = 0
        self.first_error: str | None = None

    @contextmanager
    def resumed(self, numbers: Iterator[int]) -> Iterator[int]:
        """Opens the file, and yields how many of the rows with these numbers it has."""
        with locked(self._path, self._option) as self._file:
            self._check(numbers)
            try:
                yield self.rows
            finally:
                self.flush()

    def _check(self, numbers: Iterator[int]) -> None:
        """Checks that the file holds this job's first rows, and drops a line that was cut off."""
        self._file.seek(0)
        end = 0
        while line := self._file.readline(MOST_ROW_CHARACTERS):
            start = json_line(self._head(next(numbers, -1))).removesuffix("}\n").encode()
            if not line.endswith(b"\n") and line.startswith(start):  # only its own is read whole
                line += self._file.readline()
            # After a power cut, a file may end in zeros.
            if not line.endswith(b"\n") and start.startswith(line.rstrip(b"\0")[: len(start)]):
                if not end and not line.strip(b"\0"):
                    raise self._refusal({})
                self._file.truncate(end)
                break
            record = _parsed(line)
            if not record or not line.startswith(start):
                raise self._refusal(record)
            self._count(record)
            end += len(line)

    def write(self, number: int, record: Record) -> None:
        self._waiting.append(json_line(self._head(number) | record))
        self._count(record)
        if len(self._waiting) >= self._batch_size:
            self.flush()

    def _head(self, number: int) -> Record:
        return {"row": number, "job": str(self._job)}

    def _count(self, record: Record) -> None:
        self.rows += 1
        samples = record.get("samples") if "responses" in record else None
        if errors := [part["error"] for part in (record, *(samples or ())) if "error" in part]:
            self.errors += 1
            self.first_error = self.first_error or errors[0]

    def flush(self) -> None:
        pending, self._waiting = "".join(self._waiting), []
        append(self._file, pending.encode())

    def _refusal(self, record: Record) -> StropError:
        parts = str(record.get("job")).split("-")
        if len(parts) == len(self._job) and parts != list(self._job):
            names = "another model or other weights", "other rows", "other options"
            others = [name for name, a, b in zip(names, parts, self._job, strict=True) if a != b]
            cause = f"holds the results of a job with {' and '.join(others)}"
        elif self.rows or len(parts) == len(self._job):
            cause = f"was changed at line {self.rows + 1:,}, so the job can't go on with it"
        else:
            cause = "exists, and holds something else than this job's results"
        return StropError(f"{self._path} {cause}. Choose another {self._option}, or move it.")


@contextmanager
def locked(path: Path, option: str = "result_path") -> Iterator[BinaryIO]:
    """Opens a file for reading, and for `append`."""
    if path.exists() and not path.is_file():
        raise StropError(f"Can't write results to {path}, which is not a regular file.")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b")
    with file, holding(file.fileno(), path, option):
        yield file


def append(file: BinaryIO, content: bytes) -> None:
    """Unbuffered, so that closing has nothing left to fail on."""
    pending = memoryview(content)
    with writing(file.name):
        while pending:
            pending = pending[os.write(file.fileno(), pending) :]


def _parsed(line: bytes) -> Record:
    with suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(line), dict):
            return record
    return {}
