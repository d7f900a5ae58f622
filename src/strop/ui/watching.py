"""How each run stands, from its folder and from the job that the page started for it, if any."""

import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import yaml

from strop.errors import StropError
from strop.runs.folder import CONFIG, MESSAGES, NewerFormatError, Progress, Record, Run, read_status
from strop.runs.processes import is_alive, is_here
from strop.ui.choices import run_folders
from strop.ui.folders import Folders
from strop.ui.jobs import NO_WORD, Job, Jobs, tail

LONGEST_SILENCE = 3600  # seconds, of a run on another machine


@dataclass(frozen=True)
class WatchedRun:
    path: Path
    name: str
    last_job: Job | None

    @cached_property
    def progress(self) -> Progress:
        return Progress.from_status(self.status)

    @cached_property
    def status(self) -> Record:
        try:
            status = read_status(self.path)
        except NewerFormatError as error:
            return {"error": str(error)}
        return status if Progress.from_status(status).state else {}

    @cached_property
    def config(self) -> Record:
        """Until the run has written its own, the options that it was started with."""
        with suppress(OSError, yaml.YAMLError, TypeError, ValueError):
            return _config(self.path, (self.path / CONFIG).stat().st_mtime_ns)
        return self.last_job.facts["options"] if self.last_job else {}

    @cached_property
    def job(self) -> Job | None:
        """Unless the run has been started from a terminal since."""
        job, progress = self.last_job, self.progress
        is_own = job and (
            job.is_alive or progress.pid == job.process["pid"] or progress.started < job.ended
        )
        return job if is_own else None

    @property
    def started(self) -> float:
        return self.job.started if self.job else self.progress.started

    @cached_property
    def state(self) -> str:
        """starting, running, stopping, stopped, failed or finished."""
        job, recorded = self.job, self.progress.state
        if job and (state := job.state) != "finished":
            is_training = not self.is_unclaimed and "max_steps" in self.status
            return "starting" if state == "running" and not is_training else state
        return "failed" if recorded == "running" and not self._is_alive else recorded or "failed"

    @property
    def is_active(self) -> bool:
        return self.state in ("starting", "running", "stopping")

    @property
    def cause(self) -> str:
        return self.job.cause if self.job else str(self.status.get("error") or NO_WORD)

    @property
    def log(self) -> str:
        return self.job.log if self.job else tail(self.path / MESSAGES)

    @property
    def is_unclaimed(self) -> bool:
        """Whether its job has not got as far as the folder, which may hold an earlier run."""
        return bool(self.job and self.progress.started < self.job.started)

    @property
    def _is_alive(self) -> bool:
        if is_here(self.status):
            return is_alive(self.status)
        return time.time() - self.status.get("updated", 0) < LONGEST_SILENCE

    def stop(self) -> None:
        if self.job:
            self.job.stop()
        elif self.is_active and not is_here(self.status):
            raise StropError(f"The run is on the machine {self.status['host']}. Stop it there.")
        elif self.is_active:
            try:
                os.kill(self.progress.pid, signal.SIGTERM)
            except OSError as error:
                raise StropError(f"Can't stop the run: {error.strerror}.") from None


class Runs:
    def __init__(self, folders: Folders, jobs: Jobs) -> None:
        self._folders, self._jobs = folders, jobs

    def all(self) -> list[WatchedRun]:
        """The newest first. A job counts before it has made its folder, or if it never does."""
        jobs = self._last_jobs()
        paths = {*run_folders(self._folders)}
        paths |= {path for path, job in jobs.items() if job.state != "finished" or path.exists()}
        runs = (WatchedRun(path, self._folders.short_name(path), jobs.get(path)) for path in paths)
        return sorted(runs, key=lambda run: -run.started)

    def named(self, name: str) -> WatchedRun:
        path = self._folders.among_runs(str(self._folders.runs / name))
        return WatchedRun(path, self._folders.short_name(path), self._last_jobs().get(path))

    def start(self, arguments: list[str], options: Record) -> None:
        name = self._folders.short_name(options["output_dir"])
        if self.named(name).is_active:
            raise StropError(f"The run {name} is still going.")
        earlier = [job for job in self._jobs.of_kind("train") if job.facts["name"] == name]
        self._jobs.start("train", arguments, name=name, options=options)
        for job in earlier:
            job.forget()

    def resume(self, run: WatchedRun) -> None:
        """One that ended before it had options of its own starts again."""
        arguments = ["train", "--resume", "--output_dir", str(run.path)]
        if run.job and (run.is_unclaimed or not (run.path / CONFIG).exists()):
            arguments = run.job.arguments
        self.start(arguments, run.config | {"output_dir": str(run.path)})

    def _last_jobs(self) -> dict[Path, Job]:
        jobs = reversed(self._jobs.of_kind("train"))
        return {self._folders.runs / job.facts["name"]: job for job in jobs}


@lru_cache(maxsize=1024)
def _config(run: Path, changed: int) -> Record:
    return dict(Run(run).config)
