"""From each row's scores to the figures of a report, for one model or for two side by side."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.inference import intervals
from strop.inference.intervals import Interval

ROUNDING = 1e-9


@dataclass(frozen=True)
class Measure:
    """Over the rows that every model has a score for, so that the figures compare."""

    model: Interval | None  # None if no row has a score
    rows: int
    left_out: int
    base: Interval | None = None
    difference: Interval | None = None
    better: int | None = None  # rows
    worse: int | None = None

    def as_json(self) -> dict[str, Any]:
        fields = {n: v._asdict() if isinstance(v, Interval) else v for n, v in vars(self).items()}
        own = fields.pop("model") or dict.fromkeys(Interval._fields)
        return own | {name: value for name, value in fields.items() if value is not None}


def row_means(grades: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.nansum(grades, axis=1) / (~np.isnan(grades)).sum(axis=1)


def measure(values: np.ndarray, base: np.ndarray | None = None) -> Measure:
    """Of a value for each row."""
    known = ~np.isnan(values if base is None else values + base)
    counts = int(known.sum()), int((~known).sum())
    if not known.any():
        return Measure(None, *counts)
    own = values[known]
    if base is None:
        return Measure(_mean(own), *counts)
    other = base[known]
    change = intervals.difference(own, other)
    return Measure(_mean(own), *counts, _mean(other), change, *_changes(own - other))


def measure_perplexity(own: np.ndarray, base: np.ndarray | None = None) -> Measure:
    """Of [rows, 2] summed losses and tokens."""
    known = ~np.isnan(own if base is None else own + base).any(axis=1)
    counts = int(known.sum()), int((~known).sum())
    if not known.any():
        return Measure(None, *counts)
    first = own[known, 0], own[known, 1]
    if base is None:
        return Measure(intervals.perplexity(*first), *counts)
    second = base[known, 0], base[known, 1]
    return Measure(
        intervals.perplexity(*first),
        *counts,
        intervals.perplexity(*second),
        intervals.perplexity_difference(first, second),
        *_changes(second[0] - first[0]),
    )


def pass_rates(
    grades: list[np.ndarray], wanted: list[int], threshold: float, always: bool = False
) -> Iterator[tuple[int, list[np.ndarray]]]:
    """For each k, each model's pass@k on each row that has k scores or more."""
    samples = grades[0].shape[1]
    are_binary = all(intervals.is_binary(g[~np.isnan(g)]) for g in grades)
    if not wanted and (always or (samples > 1 and are_binary)):
        wanted = [*(2**power for power in range(samples.bit_length())), samples]
    counts = [((~np.isnan(g)).sum(axis=1), (g >= threshold).sum(axis=1)) for g in grades]
    for k in sorted(set(wanted)):
        yield k, [np.array([_rate(k, n, c) for n, c in zip(*of, strict=True)]) for of in counts]


def _rate(k: int, samples: int, passed: int) -> float:
    return intervals.pass_at(k, samples, passed) if samples >= k else np.nan


def _mean(values: np.ndarray) -> Interval:
    """The interval of a share stays within 0 and 1."""
    value, low, high = estimate = intervals.mean(values)
    if low is None or high is None or values.min() < 0 or values.max() > 1:
        return estimate
    return Interval(value, max(low, 0.0), min(high, 1.0))


def _changes(gains: np.ndarray) -> tuple[int, int]:
    return int((gains > ROUNDING).sum()), int((gains < -ROUNDING).sum())
