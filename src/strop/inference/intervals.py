"""Estimates over rows, with 95% confidence intervals."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.95
Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)


class Interval(NamedTuple):
    value: float
    low: float | None  # a single row may give no interval
    high: float | None


def mean(values: np.ndarray) -> Interval:
    """Wilson's interval for values of 0 or 1, and otherwise Student's."""
    value, count = float(values.mean()), len(values)
    if not is_binary(values):
        return _student(value, values - value)
    centre = (count * value + Z**2 / 2) / (count + Z**2)
    half = Z * math.sqrt(count * value * (1 - value) + Z**2 / 4) / (count + Z**2)
    return Interval(value, max(centre - half, 0.0), min(centre + half, 1.0))


def difference(values: np.ndarray, others: np.ndarray) -> Interval:
    """Paired. For values of 0 or 1 it is Agresti and Min's, which is never of width 0."""
    changes = values - others
    value = float(changes.mean())
    if not (is_binary(values) and is_binary(others)):
        return _student(value, changes - value)
    gains, losses, count = (changes > 0).sum() + 0.5, (changes < 0).sum() + 0.5, len(changes) + 2
    centre = float(gains - losses) / count
    half = Z * math.sqrt(gains + losses - (gains - losses) ** 2 / count) / count
    return Interval(value, max(centre - half, -1.0), min(centre + half, 1.0))


def perplexity(losses: np.ndarray, tokens: np.ndarray) -> Interval:
    """Over all tokens. A row's tokens depend on each other, so the interval counts rows."""
    loss, *ends = _student(*_per_token(losses, tokens))
    return Interval(float(np.exp(loss)), *(end and float(np.exp(end)) for end in ends))


def perplexity_difference(
    own: tuple[np.ndarray, np.ndarray], other: tuple[np.ndarray, np.ndarray]
) -> Interval:
    (loss, pulls), (other_loss, other_pulls) = _per_token(*own), _per_token(*other)
    first, second = np.exp(loss), np.exp(other_loss)
    return _student(float(first - second), first * pulls - second * other_pulls)


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that some of k samples pass, without bias (Chen et al., 2021)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def is_binary(values: np.ndarray) -> bool:
    return bool(np.isin(values, (0, 1)).all())


def _per_token(losses: np.ndarray, tokens: np.ndarray) -> tuple[float, np.ndarray]:
    """A ratio of sums, and how far each row pulls it (the delta method)."""
    loss = float(losses.sum() / tokens.sum())
    return loss, (losses - loss * tokens) / tokens.mean()


def _student(value: float, deviations: np.ndarray) -> Interval:
    if (count := len(deviations)) < 2:
        return Interval(value, None, None)
    half = _t_quantile(count - 1) * math.sqrt((deviations**2).sum() / (count - 1) / count)
    return Interval(value, value - half, value + half)


def _t_quantile(freedom: int) -> float:
    """With t = sqrt(freedom) * tan(angle), the angle's density is a power of its cosine."""
    edges = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(freedom)), 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(CONFIDENCE * mass[-1], mass, edges[1:]))
