"""The run folder: the only channel between a job and whoever watches it."""

import json
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from strop.console import copied_to, say
from strop.errors import StropError, writing
from strop.options.config_file import read_config
from strop.runs.locking import TakenError
from strop.runs.processes import identity_of

FORMAT_VERSION = 1
CONFIG, STATUS, PROBLEMS, FINAL = "config.yaml", "status.json", "problems.jsonl", "final"
CHECKPOINTS, CURVES, MESSAGES = "checkpoints", "curves.png", "strop.log"
METRICS, VALIDATION = "metrics.jsonl", "validation.jsonl"
COMPLETIONS, VALIDATION_COMPLETIONS = "completions.jsonl", "validation_completions.jsonl"
_LOGS = PROBLEMS, METRICS, VALIDATION, COMPLETIONS, VALIDATION_COMPLETIONS
# Some readers end a line at these, terminals obey them, or UTF-8 lacks them.
_UNSAFE = re.compile("[\\x7f-\\x9f\\u2028\\u2029\\ud800-\\udfff]")
# Half of a YAML file is valid too, so a run's config is written between these.
_OPENING, _ENDING = "# The options of a Strop run.\n", "# The end of its options.\n"

Record = dict[str, Any]


class NewerFormatError(StropError):
    """Unlike a damaged file, such a one must not be written anew."""


def check_format(facts: Record, place: object) -> None:
    if facts.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise NewerFormatError(f"{place} was written by a newer Strop. Upgrade to open it.")


@dataclass(frozen=True)
class Run:
    """A run folder, for reading. Each property reads the folder anew."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def config(self) -> Record:
        check_config(self.path)
        return read_config(self.path / CONFIG)

    @property
    def status(self) -> Record:
        try:
            check_format(status := dict(json.loads((self.path / STATUS).read_bytes())), self.path)
            return status
        except NewerFormatError:
            raise
        except (ValueError, TypeError):
            raise StropError(
                f"{self.path / STATUS} is damaged. Resuming the run writes it anew."
            ) from None

    @property
    def metrics(self) -> list[Record]:
        return self.read_log(METRICS)

    @property
    def validation(self) -> list[Record]:
        return self.read_log(VALIDATION)

    def read_log(self, name: str) -> list[Record]:
        path = self.path / name
        # What follows the last newline is a line that is still being written.
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        try:
            return [json.loads(line) for line in lines]
        except ValueError:
            raise StropError(f"{path} has a line that is not JSON. Move the file away.") from None


def read_status(run: Path) -> Record:
    """Empty if the file is missing or damaged."""
    try:
        return Run(run).status
    except NewerFormatError:
        raise
    except (OSError, StropError):
        return {}


def check_config(run: Path) -> None:
    read_status(run)  # refuses a newer run, whose options would otherwise seem misspelt
    with (run / CONFIG).open(errors="replace") as file:
        is_ours = _OPENING.startswith(file.read(len(_OPENING)))
        if is_ours and not any(line.strip() == _ENDING.strip() for line in file):
            raise StropError(
                f"{run / CONFIG} is cut off. Restore it from a copy, or move it away and give "
                "the run's options again."
            )


class Progress(NamedTuple):
    """How far the job in a folder got. A folder with no readable status has the defaults."""

    state: str | None = None
    step: int = 0
    pid: int = 0
    started: float = 0.0

    @staticmethod
    def of(path: Path) -> "Progress":
        return Progress.from_status(read_status(path))

    @staticmethod
    def from_status(status: Record) -> "Progress":
        try:
            return Progress(
                status["state"], int(status["step"]), int(status["pid"]), float(status["started"])
            )
        except (ValueError, KeyError, TypeError):
            return Progress()

    @property
    def ended_before_training(self) -> bool:
        """Such a run holds nothing of value, so the corrected command may reuse its folder."""
        return self.state in ("failed", "stopped") and not self.step


def date_of(path: Path) -> datetime:
    """What a run's chat template takes for now. It is fixed, as the run's tokens depend on it."""
    try:
        return datetime.fromisoformat(Run(path).status["date"])
    except (OSError, ValueError, KeyError, TypeError):
        return datetime.now()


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
            if Progress.of(path).ended_before_training:
                for name in (*_LOGS, STATUS):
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
            draft.write_text(_OPENING + text + _ENDING, encoding="utf-8")
            _sync(draft)

    def append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        lines = map(json_line, records)
        if first := next(lines, None):
            with writing(path := self.path / name), path.open("a", encoding="utf-8") as file:
                file.writelines(chain([first], lines))

    def log_sizes(self) -> dict[str, int]:
        return {name: path.stat().st_size for name in _LOGS if (path := self.path / name).exists()}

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
                for path in filter(Path.is_file, draft.rglob("*")) if draft.is_dir() else ():
                    _sync(path)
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


def check_free(path: Path) -> None:
    """Refuses a folder in which a run would overwrite something."""
    taken = [
        name
        for name in (STATUS, CONFIG, FINAL, CHECKPOINTS, CURVES, *_LOGS)
        if (path / name).exists()
    ]
    if taken and not Progress.of(path).ended_before_training:
        advice = ", or go on with resume" if STATUS in taken else ""
        raise TakenError(f"{path} already holds {taken[0]}. Choose another output_dir{advice}.")


def json_line(record: Mapping[str, Any]) -> str:
    """JSON has no NaN or infinity, so they become null."""
    try:
        text = json.dumps(record, ensure_ascii=False, default=str, allow_nan=False)
    except ValueError:
        finite = json.loads(json.dumps(record, default=str), parse_constant=lambda _: None)
        text = json.dumps(finite, ensure_ascii=False)
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"
