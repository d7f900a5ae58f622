"""Copies of a run's metrics for TensorBoard, Weights & Biases and MLflow."""

import json
import math
import os
import re
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import Any, Literal, Protocol, Self

from strop.console import say
from strop.errors import StropError, install_hint
from strop.options.reporting import ReportOptions

# In MLflow's words.
_Outcome = Literal["FINISHED", "KILLED", "FAILED"]
_MLFLOW_PARAM_LENGTH = 6000


def check_trackers(options: ReportOptions) -> None:
    """Refuses a tracker whose library is missing, without importing any."""
    for name in options.report_to:
        spec = find_spec(name)
        # A folder of logs called `wandb` in the working folder is found too, but has no origin.
        if spec is None or spec.origin is None:
            raise StropError(f"report_to {name} needs its library. {install_hint(name)}")


class Trackers:
    """Feeds the trackers in `report_to`. One that fails is dropped, and training goes on."""

    def __init__(
        self, options: ReportOptions, folder: Path, config: Mapping[str, Any], first_step: int
    ) -> None:
        self._names = options.report_to
        self._run = _TrackedRun(
            options.run_name or folder.resolve().name, folder.resolve(), config, first_step
        )
        self._open: dict[str, _Tracker] = {}
        self._failed: set[str] = set()

    def __enter__(self) -> Self:
        for name in self._names:
            with self._surviving_failure(name):
                self._open[name] = _TRACKERS[name](self._run)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        outcome: _Outcome = "FINISHED"
        if error is not None:
            outcome = "KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED"
        while self._open:
            name, tracker = self._open.popitem()
            with self._surviving_failure(name):
                tracker.close(outcome)

    def log(self, step: int, metrics: Mapping[str, Any], held_out: bool) -> None:
        """Sends the finite numbers among `metrics`, as `train/NAME` or `eval/NAME`."""
        group = "eval" if held_out else "train"
        numbers = {
            f"{group}/{name}".encode(errors="replace").decode(): float(value)  # any file's name
            for name, value in metrics.items()
            if name != "step" and isinstance(value, Real) and math.isfinite(value)
        }
        for name, tracker in self._open.items():
            if numbers and name not in self._failed:
                with self._surviving_failure(name):
                    tracker.log(step, numbers)

    @contextmanager
    def _surviving_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if name not in self._failed:
                self._failed.add(name)
                cause = str(error) or type(error).__name__
                say(f"No longer reporting to {name}; the run folder has every metric. {cause}")


@dataclass(frozen=True)
class _TrackedRun:
    name: str
    folder: Path
    config: Mapping[str, Any]
    first_step: int

    def earlier_id(self, tracker: str) -> str | None:
        """The tracker's id for the run that this one resumes."""
        if self.first_step > 1:
            with suppress(FileNotFoundError):
                return (self.folder / tracker / "run_id").read_text().strip() or None
        return None

    def keep_id(self, tracker: str, run_id: str) -> None:
        (self.folder / tracker).mkdir(parents=True, exist_ok=True)
        (self.folder / tracker / "run_id").write_text(run_id)


class _Tracker(Protocol):
    def __init__(self, run: _TrackedRun) -> None: ...
    def log(self, step: int, numbers: dict[str, float]) -> None: ...
    def close(self, outcome: _Outcome) -> None: ...


class _TensorBoard:
    def __init__(self, run: _TrackedRun) -> None:
        from tensorboard.plugins.text.summary_v2 import text_pb
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writer = EventFileWriter(str(run.folder / "tensorboard"))
        # A start event hides what was logged from its step on. Step 0 is the first validation.
        start = run.first_step if run.first_step > 1 else 0
        self._write(start, session_log={"status": "START"})
        config = json.dumps(dict(run.config), indent=2, default=str)
        self._write(start, summary=text_pb("config", f"```\n{config}\n```"))

    def log(self, step: int, numbers: dict[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in numbers.items()]
        self._write(step, summary={"value": values})

    def close(self, outcome: _Outcome) -> None:
        self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.add_event(Event(wall_time=time.time(), step=step, **content))
        self._writer.flush()  # a killed job must not lose steps that its checkpoint covers


class _WeightsAndBiases:
    def __init__(self, run: _TrackedRun) -> None:
        import wandb

        earlier_id = run.earlier_id("wandb")
        self._run = wandb.init(
            id=earlier_id or os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12],
            resume="allow" if earlier_id else None,
            name=run.name,
            dir=run.folder,
            config=dict(run.config),
            reinit="create_new",  # leaves alone a run that the caller has open
            settings=wandb.Settings(console="off"),  # the terminal shows the user's data
        )
        run.keep_id("wandb", self._run.id)
        # W&B's own step may only rise, but a resumed run repeats steps.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, numbers: dict[str, float]) -> None:
        self._run.log(numbers | {"step": step})

    def close(self, outcome: _Outcome) -> None:
        self._run.finish(exit_code=int(outcome != "FINISHED"))


class _MLflow:
    def __init__(self, run: _TrackedRun) -> None:
        # Whoever logs to a folder does not expect a call to MLflow's makers.
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        address = None
        if not mlflow.is_tracking_uri_set():
            os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # needs no database driver
            address = (run.folder / "mlflow" / "store").as_uri()
        self._client = mlflow.MlflowClient(address)
        if earlier_id := run.earlier_id("mlflow"):
            self._id = earlier_id
            self._client.update_run(self._id, status="RUNNING")
            return
        self._id = self._client.create_run(self._experiment_id(), run_name=run.name).info.run_id
        run.keep_id("mlflow", self._id)
        options = [
            mlflow.entities.Param(name, str(value)[:_MLFLOW_PARAM_LENGTH])
            for name, value in run.config.items()
        ]
        self._client.log_batch(self._id, params=options)

    def log(self, step: int, numbers: dict[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [Metric(_mlflow_name(name), value, now, step) for name, value in numbers.items()]
        self._client.log_batch(self._id, metrics=metrics)

    def close(self, outcome: _Outcome) -> None:
        self._client.set_terminated(self._id, outcome)

    def _experiment_id(self) -> str:
        if chosen := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return chosen
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "strop"
        experiment = self._client.get_experiment_by_name(name)
        return experiment.experiment_id if experiment else self._client.create_experiment(name)


def _mlflow_name(name: str) -> str:
    """MLflow allows few characters, and in a folder `reward` and `reward/NAME` would collide."""
    group, _, rest = name.partition("/")
    allowed = re.sub(r"[^\w.\- ]", "_", rest.replace("/", "."))
    # The limit is that of a file's name. A long path's end tells it apart.
    return f"{group}/{allowed.encode()[-240:].decode(errors='ignore')}"


_TRACKERS: dict[str, type[_Tracker]] = {
    "tensorboard": _TensorBoard,
    "wandb": _WeightsAndBiases,
    "mlflow": _MLflow,
}
