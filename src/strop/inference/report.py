"""What an evaluation found, and the files that keep it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from strop.errors import StropError, writing
from strop.inference.grading import Grades
from strop.inference.measures import ROUNDING, Measure, row_means
from strop.inference.metrics import PERPLEXITY
from strop.inference.results import (
    CHANGED,
    REPORT,
    SCORES,
    JobId,
    Results,
    append,
    locked,
    read_lines,
)
from strop.inference.rows import Rows
from strop.runs.folder import Record, json_line

OWNER = ".strop-eval"


@dataclass(frozen=True)
class Report:
    path: Path  # the folder
    model: str
    base_model: str | None
    rows: int
    metrics: dict[str, Measure]
    notes: list[str]

    def __getitem__(self, metric: str) -> Measure:
        return self.metrics[metric]

    @property
    def changed(self) -> Iterator[Record]:
        """The rows on which the two models score differently."""
        return read_lines(self.path / CHANGED)

    def as_json(self) -> dict[str, Any]:
        metrics = {name: measure.as_json() for name, measure in self.metrics.items()}
        return json.loads(json_line(vars(self) | {"metrics": metrics}))  # without infinities


@contextmanager
def claimed(folder: Path, job: JobId) -> Iterator[None]:
    """Scores and the report are written anew only for the same model on the same rows."""
    owner = f"{job.model}-{job.data}".encode()
    taken = [name for name in (REPORT, SCORES, CHANGED) if (folder / name).exists()]
    refusal = StropError(f"{folder} holds another job's results. Choose another output_dir.")
    if taken and not (folder / OWNER).exists():
        raise refusal
    with locked(folder / OWNER, "output_dir") as file:
        file.seek(0)
        if file.read() != owner:
            if taken:
                raise refusal
            with writing(folder):
                file.truncate(0)
            append(file, owner)
        yield


def write_report(
    report: Report, rows: Rows, answers: list[Results], grades: list[Grades], sums: list[np.ndarray]
) -> None:
    """The lists have an entry for the model, and then one for any base model."""
    values = [{name: row_means(grade) for name, grade in own.items()} for own in grades]
    values = values or [{} for _ in sums]
    for own, pairs in zip(values, sums, strict=False):
        own[PERPLEXITY] = np.exp(pairs[:, 0] / pairs[:, 1])
    readers = [iter(results) for results in answers]
    with _replacing(report.path / SCORES) as scores, _replacing(report.path / CHANGED) as changed:
        for index, row in enumerate(rows):
            mine, *base = ({n: float(v[index]) for n, v in of.items()} for of in values)
            line = {"row": row.number, "scores": mine} | ({"base_scores": base[0]} if base else {})
            scores.write(json_line(line))
            written = [next(reader) for reader in readers]
            # All perplexities change, so they count only where there is nothing else.
            names = mine.keys() - {PERPLEXITY} or mine.keys()
            if base and any(abs(mine[name] - base[0][name]) > ROUNDING for name in names):
                changed.write(json_line(line | {"place": row.row.place} | _texts(written)))
    with _replacing(report.path / REPORT) as file:
        file.write(json.dumps(report.as_json(), indent=2) + "\n")


def _texts(lines: list[Record]) -> Record:
    if not lines:
        return {}
    own, base = lines
    responses = "response", "responses"
    shown = {name: own[name] for name in ("prompt", "reference", *responses) if name in own}
    return shown | {f"base_{name}": base[name] for name in responses if name in base}


@contextmanager
def _replacing(path: Path) -> Iterator[TextIO]:
    draft = path.with_name(f".{path.name}.partial")
    with writing(path):
        with draft.open("w", encoding="utf-8") as file:
            yield file
        draft.replace(path)
