"""A picture of a run's metrics."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from strop.runs.folder import Record, Run
from strop.runs.series import thinned

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_METRICS = "loss", "reward", "accuracy", "kl", "learning_rate", "grad_norm"
_MOST_POINTS = 500  # about a panel's width in pixels
_MOST_MARKERS = 50
# Within a panel. A layout engine would take twice as long as the drawing.
_PLOT_AREA = 0.19, 0.16, 0.76, 0.73

Points = list[tuple[int, float]]


def draw_curves(run: Run, path: Path) -> None:
    """Writes a PNG, whatever the suffix of `path`."""
    plot_curves(run).savefig(path, format="png", dpi=120)


def plot_curves(run: Run) -> "Figure":
    """A panel for each of the main metrics that the run has. It holds no text of the user's."""
    from matplotlib.figure import Figure

    training, held_out = run.metrics, run.validation
    curves = {name: (_points(training, name), _points(held_out, name)) for name in _METRICS}
    names = [name for name in _METRICS if name == "loss" or any(curves[name])]
    columns = 2 if len(names) == 4 else min(len(names), 3)
    rows = math.ceil(len(names) / columns)
    figure = Figure(figsize=(4.5 * columns, 3.2 * rows))
    for position, name in enumerate(names):
        first = figure.axes[0] if figure.axes else None
        row, column = divmod(position, columns)
        left, bottom, width, height = _PLOT_AREA
        corner = (column + left) / columns, (rows - 1 - row + bottom) / rows
        area = *corner, width / columns, height / rows
        axes = figure.add_axes(area, sharex=first, title=name, xlabel="step")
        _draw_panel(axes, *curves[name])
    return figure


def _points(records: list[Record], name: str) -> Points:
    return [
        (record["step"], value)
        for record in records
        if isinstance(value := record.get(name), int | float) and math.isfinite(value)
    ]


def _draw_panel(axes: "Axes", training: Points, held_out: Points) -> None:
    from matplotlib.ticker import MaxNLocator

    _draw_line(axes, training, "training", color="C0", marker=".")
    _draw_line(axes, held_out, "held out", color="C1", marker="o")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5], min_n_ticks=1))
    axes.ticklabel_format(axis="y", scilimits=(-3, 4), useOffset=False)
    axes.grid(alpha=0.3)
    if held_out:
        axes.legend()


def _draw_line(axes: "Axes", points: Points, label: str, color: str, marker: str) -> None:
    if not points:
        return
    steps, values = np.array(points, dtype=float).T
    if len(points) > _MOST_POINTS:
        # The line shows the means of stretches of steps, and a band keeps their spikes in sight.
        steps, values, low, high = thinned(steps, values, _MOST_POINTS)
        axes.fill_between(steps, low, high, color=color, alpha=0.25, linewidth=0)
    marker = marker if len(points) <= _MOST_MARKERS else ""
    axes.plot(steps, values, label=label, color=color, marker=marker, markersize=4, linewidth=1.2)
