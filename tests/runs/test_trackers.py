import json
import os
import shutil
import struct
import subprocess
import sys
from unittest import mock

import pytest
from pydantic import ValidationError

from strop.errors import StropError
from strop.options.reporting import ReportOptions
from strop.runs.trackers import Trackers, check_trackers

NAMES = ["tensorboard", "wandb", "mlflow"]
CONFIG = {"learning_rate": 0.5, "system": "long " * 2000, "dataset": ["a.jsonl"], "adapter": None}
AWKWARD = {
    "step": 1,
    "reward": 0.5,
    "reward/<lambda>": 0.25,
    "loss/../my data (v\udcff).jsonl": 2,
    "skipped": True,
    "loss": None,
    "kl": float("nan"),
    "grad_norm": float("inf"),
}
AWKWARD_AS_LOGGED = {
    "train/reward": 0.5,
    "train/reward/<lambda>": 0.25,
    "train/loss/../my data (v?).jsonl": 2,
    "train/skipped": 1,
}


@pytest.fixture(autouse=True, scope="module")
def offline(tmp_path_factory):
    """Nothing may contact a host, whatever the developer's own settings are."""
    home = tmp_path_factory.mktemp("wandb")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("WANDB_", "MLFLOW_"))}
    environment |= {f"WANDB_{kind}_DIR": str(home) for kind in ("CACHE", "CONFIG", "DATA")}
    environment |= {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_SILENT": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "1",
    }
    with mock.patch.dict(os.environ, environment, clear=True):
        yield
        if wandb := sys.modules.get("wandb"):
            wandb.teardown()


def track(report_to, folder, first_step=1, **options):
    config = CONFIG | {"max_steps": first_step + 10}
    return Trackers(ReportOptions(report_to=report_to, **options), folder, config, first_step)


def stop_and_resume(name, folder):
    """Step 2 is logged again, since the checkpoint is from step 1."""
    with track(name, folder, run_name="first try") as trackers:
        trackers.log(0, {"loss": 4.0}, held_out=True)
        trackers.log(1, AWKWARD, held_out=False)
        trackers.log(2, {"loss": 9.0}, held_out=False)
        trackers.log(3, {"loss": 8.0}, held_out=False)
    with track(name, folder, first_step=2, run_name="first try") as trackers:
        trackers.log(2, {"loss": 3.0}, held_out=False)
        trackers.log(2, {"loss": 3.5}, held_out=True)


def read_tensorboard(folder):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    events = EventAccumulator(str(folder / "tensorboard"), tensor_size_guidance={}).Reload()
    return {
        tag: [
            (event.step, make_ndarray(event.tensor_proto).item()) for event in events.Tensors(tag)
        ]
        for tag in events.Tags()["tensors"]
    }


def read_wandb(folder):
    """The records of each offline file: LevelDB logs, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        data, position, record = path.read_bytes(), 7, b""
        while position < len(data):
            if (left := -position % 32768) < 7:
                position += left
            _, length, kind = struct.unpack_from("<IHB", data, position)
            position += 7 + length
            record += data[position - length : position]
            if kind in (1, 4):  # a whole record, or the last piece of one
                yield Record.FromString(record)
                record = b""


def wandb_values(items):
    pairs = ((item.key or item.nested_key[0], json.loads(item.value_json)) for item in items)
    return {name: value for name, value in pairs if not name.startswith("_")}


def read_mlflow(store, experiment="strop"):
    from mlflow import MlflowClient

    client = MlflowClient(store.as_uri())
    [run] = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return run, {
        name: [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, name)]
        for name in run.data.metrics
    }


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (None, []),
        ("none", []),
        (["none"], []),
        ("wandb", ["wandb"]),
        ("wandb, mlflow", ["wandb", "mlflow"]),
        (["tensorboard,wandb", "wandb"], ["tensorboard", "wandb"]),
    ],
)
def test_report_to_takes_words_and_lists(given, expected):
    assert ReportOptions(report_to=given).report_to == expected


@pytest.mark.parametrize("given", ["all", "none,wandb", True])
def test_report_to_refuses_what_names_no_tracker(given):
    with pytest.raises(ValidationError, match="tensorboard"):
        ReportOptions(report_to=given)


@pytest.mark.parametrize("name", NAMES)
def test_a_missing_library_gives_the_command_that_installs_it(name, tmp_path, monkeypatch):
    (tmp_path / name).mkdir()  # a folder of logs is no library
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, name, raising=False)
        for path in [], [str(tmp_path)]:
            patch.setattr(sys, "path", path)
            with pytest.raises(StropError, match=rf"pip install '\.\[{name}\]'"):
                check_trackers(ReportOptions(report_to=name))


def test_nothing_is_imported_or_written_unless_named(tmp_path):
    script = f"""
import pathlib, sys
from strop.runs.trackers import ReportOptions, Trackers, check_trackers
check_trackers(ReportOptions(report_to={NAMES}))
with Trackers(ReportOptions(), pathlib.Path(), {{}}, 1) as trackers:
    trackers.log(1, {{"loss": 1.0}}, False)
print(sorted(sys.modules.keys() & {{"torch", *{NAMES}}}))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path).strip() == b"[]"
    assert not list(tmp_path.iterdir())


def test_tensorboard_shows_one_curve_across_a_resume(tmp_path):
    stop_and_resume("tensorboard", tmp_path)
    curves = read_tensorboard(tmp_path)
    assert b'"learning_rate": 0.5' in curves.pop("config")[-1][1]
    assert curves == {name: [(1, value)] for name, value in AWKWARD_AS_LOGGED.items()} | {
        "train/loss": [(2, 3.0)],
        "eval/loss": [(0, 4.0), (2, 3.5)],
    }


def test_wandb_continues_its_run_and_keeps_repeated_steps(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "mine")
    stop_and_resume("wandb", tmp_path)
    records = list(read_wandb(tmp_path))
    first, second = [record.run for record in records if record.HasField("run")]
    assert first.run_id == second.run_id
    assert (first.project, first.display_name) == ("mine", "first try")
    assert wandb_values(first.config.update)["learning_rate"] == 0.5
    assert any(record.metric.step_metric == "step" for record in records)
    assert [wandb_values(r.history.item) for r in records if r.HasField("history")] == [
        {"step": 0, "eval/loss": 4.0},
        {"step": 1} | AWKWARD_AS_LOGGED,
        {"step": 2, "train/loss": 9.0},
        {"step": 3, "train/loss": 8.0},
        {"step": 2, "train/loss": 3.0},
        {"step": 2, "eval/loss": 3.5},
    ]


def test_mlflow_continues_its_run_in_the_run_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stop_and_resume("mlflow", tmp_path / "my run")
    run, curves = read_mlflow(tmp_path / "my run/mlflow/store")
    assert (run.info.run_name, run.info.status) == ("first try", "FINISHED")
    assert run.data.params["learning_rate"] == "0.5"
    assert sorted(curves.pop("train/loss")) == [(2, 3.0), (2, 9.0), (3, 8.0)]
    assert curves == {
        "train/reward": [(1, 0.5)],
        "train/reward._lambda_": [(1, 0.25)],
        "train/loss....my data _v__.jsonl": [(1, 2)],
        "train/skipped": [(1, 1)],
        "eval/loss": [(0, 4.0), (2, 3.5)],
    }
    assert [path.name for path in tmp_path.iterdir()] == ["my run"]


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt, "KILLED"), (OSError, "FAILED")])
def test_mlflow_follows_its_variables_and_learns_how_the_run_ended(
    tmp_path, monkeypatch, error, status
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "mine")
    with pytest.raises(error), track("mlflow", tmp_path / "sums") as trackers:
        trackers.log(1, {"loss/" + "数" * 300: 1.0}, held_out=False)
        raise error
    run, curves = read_mlflow(tmp_path / "store", "mine")
    assert (run.info.run_name, run.info.status) == ("sums", status)
    assert list(curves.values()) == [[(1, 1.0)]]


def test_a_tracker_that_fails_is_mentioned_once_and_the_others_go_on(tmp_path, capsys):
    with track("mlflow,tensorboard", tmp_path) as trackers:
        shutil.rmtree(tmp_path / "mlflow")
        for step in 1, 2:
            trackers.log(step, {"loss": 1.0}, held_out=False)
    assert capsys.readouterr().err.count("No longer reporting to mlflow") == 1
    assert read_tensorboard(tmp_path)["train/loss"] == [(1, 1.0), (2, 1.0)]


def test_a_tracker_that_cannot_start_does_not_end_the_run(tmp_path, capsys):
    (tmp_path / "tensorboard").touch()
    with track("tensorboard", tmp_path) as trackers:
        trackers.log(1, {"loss": 1.0}, held_out=False)
    assert capsys.readouterr().err.count("No longer reporting to tensorboard") == 1
