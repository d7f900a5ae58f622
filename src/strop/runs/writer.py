"""Writes a run folder, so that a kill at any moment leaves it whole."""

import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from strop.console import copied_to, say
from strop.errors import StropError, writing
from strop.runs.folder import (
    CHECKPOINTS,
    CONFIG,
    CONFIG_ENDING,
    CONFIG_OPENING,
    FORMAT_VERSION,
    LOGS,
    MESSAGES,
    STATUS,
    Progress,
    Record,
    Run,
    check_free,
    date_of,
    ended_before_training,
    json_line,
)
from strop.runs.processes import identity_of


class RunWriter:
    """Claims a folder for one job, and records how the job ends when used in `with`."""

    def __init__(self, path: Path, resumes: bool = False) -> None:
        self.path = path
        self._status: Record = {
            "format_version": FORMAT_VERSION,
            "state": "running",
            "step": 0,
            **identity_of(os.getpid()),
            "started": time.time(),
        }
        if resumes:
            if not (progress := Progress.of(path)).state:
                say(f"{path / STATUS} is damaged, and is written anew.")
            self.update_status(step=progress.step, date=date_of(path).isoformat())
            return
        check_free(path)
        with writing(path):
            path.mkdir(parents=True, exist_ok=True)
            if ended_before_training(path):
                for name in (*LOGS, STATUS):
                    (path / name).unlink(missing_ok=True)
            (path / STATUS).touch(exist_ok=False)  # fails if another job got here first
        try:
            self.update_status()
        except StropError:
            (path / STATUS).unlink()  # or the folder would count as taken
            raise

    def __enter__(self) -> "RunWriter":
        self._copying = ExitStack()
        self._copying.enter_context(copied_to(self.path / MESSAGES))  # other ranks say nothing
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._copying.close()
        try:
            if error is None:
                self.update_status(state="finished")
            elif isinstance(error, KeyboardInterrupt):
                self.update_status(state="stopped")
            else:
                self.update_status(state="failed", error=str(error) or type(error).__name__)
        except StropError:
            # A full disk has no room for a draft, but the file keeps the block that it has.
            with suppress(OSError), (self.path / STATUS).open("r+") as file:
                file.write(json.dumps(self._status, indent=2))
                file.truncate()
            if error is None:  # otherwise that is the one to report
                raise

    def update_status(self, **changes: Any) -> None:
        self._status |= changes | {"updated": time.time()}
        with self.publishing(STATUS) as draft:
            draft.write_text(json.dumps(self._status, indent=2))

    def write_config(self, options: Mapping[str, Any]) -> None:
        text = yaml.safe_dump(dict(options), sort_keys=False, allow_unicode=True)
        with self.publishing(CONFIG) as draft:
            draft.write_text(CONFIG_OPENING + text + CONFIG_ENDING, encoding="utf-8")
            _sync(draft)

    def append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        lines = map(json_line, records)
        if first := next(lines, None):
            with writing(path := self.path / name), path.open("a", encoding="utf-8") as file:
                file.writelines(chain([first], lines))

    def log_sizes(self) -> dict[str, int]:
        return {name: path.stat().st_size for name in LOGS if (path := self.path / name).exists()}

    def cut_logs(self, sizes: Mapping[str, int]) -> None:
        """Drops what was written after a checkpoint. The resumed run writes it again."""
        for name, size in self.log_sizes().items():
            path, wanted = self.path / name, sizes.get(name, 0)
            if size < wanted:
                say(f"{path} was cut off, so it lacks some of the earlier lines.")
            with writing(path):
                os.truncate(path, _end_of_lines(path, min(size, wanted)))
        for draft in (self.path / CHECKPOINTS).glob(".step-*"):
            _remove(draft)

    @contextmanager
    def publishing(self, name: str) -> Iterator[Path]:
        """A path to write a file or folder to. It appears under `name` only once it is whole."""
        target = self.path / name
        draft, former = _beside(target, "partial"), _beside(target, "former")
        try:
            with writing(target):
                target.parent.mkdir(exist_ok=True)
                _remove(draft)  # left by a job that was killed
                yield draft
                if draft.is_dir():
                    sync_folder(draft)
                if target.is_dir():
                    _remove(former)
                    target.replace(former)
                draft.replace(target)
        except BaseException:
            _remove(draft)
            raise
        shutil.rmtree(former, ignore_errors=True)


class NullWriter(RunWriter):
    """Stands in for the writer in a dry run, and on all ranks but the first."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def update_status(self, **changes: Any) -> None:
        pass

    def append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        pass

    def write_config(self, options: Mapping[str, Any]) -> None:
        pass

    def cut_logs(self, sizes: Mapping[str, int]) -> None:
        pass

    @contextmanager
    def publishing(self, name: str) -> Iterator[Path]:
        yield _beside(self.path / name, "partial")


def _beside(target: Path, ending: str) -> Path:
    return target.with_name(f".{target.name}.{ending}")


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def sync_folder(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        _sync(path)


def _sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _end_of_lines(path: Path, size: int) -> int:
    """Where the last whole line ends, within the first `size` bytes."""
    with path.open("rb") as file:
        while size:
            start = file.seek(max(size - 2**16, 0))
            if end := file.read(size - start).rfind(b"\n") + 1:
                return start + end
            size = start
    return 0


def record_failure(path: Path, cause: str, since: float) -> None:
    """For a job that was started after `since`, by whoever has seen it end."""
    job = Progress.of(path)
    if job.started >= since and job.state != "finished":
        status = Run(path).status | {"state": "failed", "error": cause}
        with suppress(StropError):
            RunWriter(path, resumes=True).update_status(**status)
