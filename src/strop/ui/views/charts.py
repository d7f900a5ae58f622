"""Curves of several runs, as SVG that takes its colours from the page."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from strop.errors import StropError
from strop.runs.folder import METRICS, VALIDATION
from strop.runs.series import read_series, thinned
from strop.ui.markup import Html, notice, number, tag
from strop.ui.words import t

TITLES = {
    "reward": t("Reward"),
    "loss": t("Loss"),
    "accuracy": t("Accuracy"),
    "kl": t("KL divergence"),
    "completion_length": t("Completion length"),
    "tokens": t("Tokens per step"),
    "speed": t("Tokens per second"),
    "entropy": t("Entropy"),
    "grad_norm": t("Gradient norm"),
    "learning_rate": t("Learning rate"),
}
READ = (*(name for name in TITLES if name != "speed"), "seconds")
COLOURS, MOST_POINTS, MOST_DOTS = 8, 300, 40
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 440, 220, 54, 16, 10, 24


@dataclass(frozen=True)
class Curve:
    colour: int
    steps: np.ndarray
    values: np.ndarray
    is_held_out: bool


def charts(runs: list[Path], smoothing: float, most: int | None = None) -> Html:
    """One for each metric that any of the runs has."""
    curves: dict[str, list[Curve]] = {name: [] for name in TITLES}
    for colour, run in enumerate(runs):
        for file in METRICS, VALIDATION:
            try:
                series = read_series(run / file, READ)
            except StropError as error:
                return notice(error, kind="problem")
            with np.errstate(all="ignore"):
                series = series | {"speed": series["tokens"] / series["seconds"]}
            for name, own in curves.items():
                if (known := np.isfinite(series[name])).any():
                    points = series["step"][known], series[name][known]
                    own.append(Curve(colour % COLOURS, *points, file == VALIDATION))
    found = [(name, own) for name, own in curves.items() if own][:most]
    return tag(
        "div.charts", (_chart(n, own, smoothing * (n != "learning_rate")) for n, own in found)
    )


def smoothed(values: np.ndarray, weight: float) -> np.ndarray:
    """A moving average in which each older value counts `weight` times as much as the next."""
    sums, shares = (
        np.array(list(accumulate(terms, lambda total, term: total * weight + term)))
        for terms in (values, np.ones(len(values)))
    )
    return sums / shares


class _Scale:
    def __init__(self, arrays: list[np.ndarray], start: int, end: int, is_whole: bool) -> None:
        low, high = min(map(np.min, arrays)), max(map(np.max, arrays))
        room = (
            0.04 * (high - low) * (not is_whole) if high > low else abs(high) / 10 + is_whole or 1
        )
        self._limits, self._ends = (low - room, high + room), (start, end)
        ticks = MaxNLocator(5, integer=is_whole, steps=[1, 2, 5, 10]).tick_values(*self._limits)
        self.ticks = [tick for tick in ticks if low - room <= tick <= high + room]

    def __call__(self, values: Any) -> Any:
        return np.interp(values, self._limits, self._ends).round(1)


def _chart(name: str, curves: list[Curve], smoothing: float) -> Html:
    x = _Scale([curve.steps for curve in curves], LEFT, WIDTH - RIGHT, is_whole=True)
    y = _Scale([curve.values for curve in curves], HEIGHT - BOTTOM, TOP, is_whole=False)
    axes = [
        *(tag("path.grid", d=f"M{LEFT} {y(tick)}H{WIDTH - RIGHT}") for tick in y.ticks),
        *(tag("text.y", number(tick + 0.0), x=LEFT - 6, y=y(tick)) for tick in y.ticks),
        *(tag("text.x", f"{tick:,.0f}", x=x(tick), y=HEIGHT - 6) for tick in x.ticks),
    ]
    lines = (tag(f"g.run-{c.colour}", _lines(c, x, y, smoothing)) for c in curves)
    latest = (
        tag(f"span.run-{c.colour}", c.is_held_out and [t("held out"), " "], number(c.values[-1]))
        for c in curves
    )
    picture = tag("svg", axes, lines, viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img")
    points = sum(len(curve.steps) for curve in curves if not curve.is_held_out)
    caption = tag("figcaption", tag("strong", TITLES[name]), latest)
    return tag("figure", caption, picture, data_metric=name, data_points=points)


def _lines(curve: Curve, x: _Scale, y: _Scale, smoothing: float) -> Iterator[Html]:
    steps, values, low, high = thinned(curve.steps, curve.values, MOST_POINTS)

    def line(style: str, steps: np.ndarray, values: np.ndarray) -> Html:
        points = " ".join(f"{a},{b}" for a, b in zip(x(steps), y(values), strict=True))
        return tag(f"polyline.{style}", points=points)

    if curve.is_held_out:
        yield line("held-out", steps, values)
    else:  # the raw line goes through each stretch's extremes, so that spikes stay in sight
        yield line("raw", steps.repeat(2), np.stack([low, high], axis=1).ravel())
        yield line("smooth", steps, smoothed(values, smoothing))
    if len(steps) <= MOST_DOTS:
        for step, value in zip(steps, values, strict=True):
            tip = tag("title", f"{step:,.0f}: {number(value)}")
            style = "held-out" if curve.is_held_out else "raw"
            yield tag(f"circle.{style}", tip, cx=x(step), cy=y(value), r=3)
