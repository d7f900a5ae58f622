"""The run folder: the only channel between a job and whoever watches it."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from strop.errors import StropError
from strop.options.config_file import read_config
from strop.paths import exists
from strop.runs.locking import TakenError

FORMAT_VERSION = 1
CONFIG, STATUS, PROBLEMS, FINAL = "config.yaml", "status.json", "problems.jsonl", "final"
CHECKPOINTS, CURVES, MESSAGES = "checkpoints", "curves.png", "strop.log"
METRICS, VALIDATION = "metrics.jsonl", "validation.jsonl"
COMPLETIONS, VALIDATION_COMPLETIONS = "completions.jsonl", "validation_completions.jsonl"
LOGS = PROBLEMS, METRICS, VALIDATION, COMPLETIONS, VALIDATION_COMPLETIONS
# Some readers end a line at these, terminals obey them, or UTF-8 lacks them.
_UNSAFE = re.compile("[\\x7f-\\x9f\\u2028\\u2029\\ud800-\\udfff]")
# Half of a YAML file is valid too, so a run's config is written between these.
CONFIG_OPENING, CONFIG_ENDING = "# The options of a Strop run.\n", "# The end of its options.\n"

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
        lines = path.read_bytes().split(b"\n")[:-1] if exists(path) else []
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
        is_ours = CONFIG_OPENING.startswith(file.read(len(CONFIG_OPENING)))
        if is_ours and not any(line.strip() == CONFIG_ENDING.strip() for line in file):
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


def ended_before_training(path: Path) -> bool:
    """Such a run holds nothing of value, so the corrected command may reuse its folder."""
    job = Progress.of(path)
    # A status that was written anew after damage has lost count of the steps.
    has_saved = (path / FINAL).exists() or any((path / CHECKPOINTS).glob("step-*"))
    return job.state in ("failed", "stopped") and not job.step and not has_saved


def date_of(path: Path) -> datetime:
    """What a run's chat template takes for now. It is fixed, as the run's tokens depend on it."""
    try:
        return datetime.fromisoformat(Run(path).status["date"])
    except (OSError, ValueError, KeyError, TypeError):
        return datetime.now()


def check_free(path: Path) -> None:
    """Refuses a folder in which a run would overwrite something."""
    taken = [
        name
        for name in (STATUS, CONFIG, FINAL, CHECKPOINTS, CURVES, *LOGS)
        if (path / name).exists()
    ]
    if taken and not ended_before_training(path):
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
