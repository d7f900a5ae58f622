import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import strop
from rollout_servers import until
from strop.runs.processes import identity_of
from strop.runs.writer import RunWriter
from strop.ui.jobs import Jobs
from strop.ui.views.charts import charts, smoothed
from strop.ui.views.runs import run_card
from strop.ui.watching import Runs
from support import sums


@pytest.fixture
def runs(folders):
    return Runs(folders, Jobs(folders.runs))


def test_a_run_from_a_terminal_shows_up_with_its_log(folders, runs, llama):
    strop.train(model=llama, dataset=sums(4), output_dir="runs/team/<b>", max_steps=3, val_size=1)
    (run,) = runs.all()
    assert (run.name, run.state) == ("team/<b>", "finished")
    assert "step 3/3" in run.log
    assert "team/&lt;b&gt;" in (card := run_card(run, folders)) and "<b>" not in card
    assert 'data-metric="loss" data-points="3"' in charts([run.path], 0.5)


@pytest.mark.parametrize(
    ("changes", "state"),
    [
        ({}, "running"),
        ({"started": 1, "since_boot": 0}, "failed"),  # another process has its number now
        ({"started": 1}, "running"),  # the clock was set
        ({"started": 1, "host": "another", "updated": time.time()}, "running"),
        ({"host": "another", "updated": 1}, "failed"),
        ({"state": "failed", "error": "Why."}, "failed"),
        ({"step": "damaged"}, "failed"),
    ],
)
def test_a_run_whose_process_is_gone_has_failed(folders, runs, changes, state):
    status = {"state": "running", "step": 1, "started": time.time()} | identity_of(os.getpid())
    status |= changes
    (folders.runs / "one").mkdir()
    (folders.runs / "one/status.json").write_text(json.dumps(status))
    (run,) = runs.all()
    assert f'data-state="{state}"' in run_card(run, folders)
    assert (run.cause == "Why.") == ("error" in changes)


def test_a_job_that_never_made_its_folder_has_failed_with_its_cause(folders, runs):
    arguments = ["train", "--model", "m", "--dataset", "missing.jsonl"]
    runs.start(arguments, {"output_dir": str(folders.runs / "early")})
    with pytest.raises(strop.StropError, match="still going"):
        runs.resume(runs.named("early"))
    until(lambda: runs.named("early").state == "failed")
    assert runs.all()[0].cause.startswith("Can't read the dataset missing.jsonl")


def test_a_job_outlives_the_ui_and_is_found_by_the_next(folders):
    os.mkfifo("config.yaml")  # the job waits here until the UI is gone
    program = (
        "import os, pathlib, signal, sys\n"
        "from strop.ui.jobs import Jobs\n"
        "Jobs(pathlib.Path(sys.argv[1])).start('train', ['train', 'config.yaml'])\n"
        "os.killpg(0, signal.SIGKILL)"
    )
    ui = subprocess.run([sys.executable, "-c", program, folders.runs], start_new_session=True)
    assert ui.returncode == -signal.SIGKILL
    (job,) = Jobs(folders.runs).of_kind("train")

    def is_delivered():
        with suppress(OSError):  # while nothing reads it
            with os.fdopen(os.open("config.yaml", os.O_WRONLY | os.O_NONBLOCK), "w") as pipe:
                pipe.write("model: m\ndataset: missing.jsonl")
            return True
        return False

    until(lambda: is_delivered() or not job.is_alive)
    until(lambda: not job.is_alive)
    assert job.cause.startswith("Can't read the dataset missing.jsonl")


def test_an_odd_path_stays_literal(folders):
    path = "$(touch ran) 'a  b'.jsonl"
    job = Jobs(folders.runs).start("train", ["train", "--model", "m", "--dataset", path])
    until(lambda: not job.is_alive)
    assert not Path("ran").exists()
    assert job.cause.startswith(f"Can't read the dataset {path}")


def test_a_job_that_was_to_replace_a_run_is_started_again_and_not_that_run(folders, runs, llama):
    old = strop.train(model=llama, dataset=sums(4), output_dir="runs/old", max_steps=1)
    runs.start(arguments := ["train", "--overwrite_output_dir"], {"output_dir": str(old.path)})
    runs.named("old").job.kill()
    assert runs.named("old").state == "stopped"
    runs.resume(runs.named("old"))
    (job := runs.named("old").job).kill()
    assert job.arguments == arguments
    job.forget()
    assert runs.named("old").state == "finished"


def test_a_damaged_metric_leaves_the_run_resumable(folders, runs):
    with suppress(KeyboardInterrupt), RunWriter(folders.runs / "cut"):
        (folders.runs / "cut/metrics.jsonl").write_text("\0\0\0\n")
        raise KeyboardInterrupt
    assert 'data-action="resume"' in run_card(runs.named("cut"), folders)
    assert "metrics.jsonl" in charts([folders.runs / "cut"], 0)


def test_smoothing_does_not_pull_the_first_values_to_zero():
    assert smoothed(np.array([4.0, 1.0, 1.0]), 0.5) == pytest.approx([4, 2, 2.5 / 1.75])
