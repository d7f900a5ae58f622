import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from strop.runs.curves import draw_curves, plot_curves
from strop.runs.folder import METRICS, VALIDATION, Run


def write_run(folder, training, held_out=()):
    folder.mkdir(exist_ok=True)
    for name, records in (METRICS, training), (VALIDATION, held_out):
        if records:
            (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return Run(folder)


def lines_by_panel(run):
    return {
        axes.get_title(): {line.get_label(): line.get_xydata().tolist() for line in axes.lines}
        for axes in plot_curves(run).axes
    }


def test_draws_the_metrics_that_the_run_has_with_held_out_points_beside_them(tmp_path):
    training = [
        {"step": 1, "loss": 2.0, "reward": 0.1, "kl": None, "tokens": 9},
        {"step": 2, "loss": None, "reward": 0.2, "kl": None, "skipped": True},
        {"step": 3, "loss": 1.0, "reward": float("inf"), "kl": None},
    ]
    held_out = [{"step": 0, "reward": 0.0, "accuracy": 0.5}, {"step": 3, "reward": 0.4}]
    assert lines_by_panel(write_run(tmp_path, training, held_out)) == {
        "loss": {"training": [[1, 2.0], [3, 1.0]]},
        "reward": {"training": [[1, 0.1], [2, 0.2]], "held out": [[0, 0.0], [3, 0.4]]},
        "accuracy": {"held out": [[0, 0.5]]},
    }


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("losses", [[], [None], [1.5]])
def test_writes_a_png_of_a_very_short_run_whatever_the_names(tmp_path, losses):
    training = [{"step": 1, "loss": loss, r"reward/$\oops$": 1} for loss in losses]
    run = write_run(tmp_path / r"$\oops$ 数", training)
    path = run.path / ".curves.png.partial"
    draw_curves(run, path)
    with Image.open(path) as image:
        assert image.format == "PNG"
        has_colour = np.ptp(np.array(image.convert("RGB")), axis=-1).any()
    assert has_colour == (losses == [1.5])


def test_a_long_run_is_thinned_and_keeps_its_spike(tmp_path):
    training = [{"step": step, "loss": 1.0} for step in range(1, 100_001)]
    training[54_321]["loss"] = 50.0
    [axes] = plot_curves(write_run(tmp_path, training)).axes
    assert len(axes.lines[0].get_xdata()) <= 1000
    assert axes.get_ylim()[1] >= 50
    assert axes.get_xlim()[1] >= 100_000


def test_imports_matplotlib_late_and_pyplot_never(tmp_path):
    script = """
import pathlib, sys
from strop.runs.curves import Run, draw_curves
assert "matplotlib" not in sys.modules
folder = pathlib.Path(sys.argv[1])
draw_curves(Run(folder), folder / "curves.png")
assert "matplotlib.pyplot" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == 0
