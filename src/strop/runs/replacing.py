"""`overwrite_output_dir`: an earlier run is moved aside, and nothing is deleted."""

from collections.abc import Iterable
from itertools import count
from pathlib import Path

from strop.console import say
from strop.errors import StropError, writing
from strop.runs.folder import STATUS, Progress, Run, check_free
from strop.runs.locking import TakenError
from strop.runs.processes import is_alive

# What runs of Strop, and of tools built on Transformers' Trainer, leave in their folder.
_TRACES = (STATUS, "adapter_config.json", "trainer_state.json", "trainer_log.jsonl", "checkpoint-*")


def check_replaceable(folder: Path, inputs: Iterable[Path]) -> None:
    if not _holds_run(folder):
        check_free(folder)
        return
    for path in (Path.cwd(), *inputs):
        if path.exists() and path.resolve().is_relative_to(folder.resolve()):
            raise StropError(f"Can't move {folder} aside: this run needs {path}, which is in it.")
    check_not_running(folder)


def check_not_running(folder: Path) -> None:
    if Progress.of(folder).state == "running" and is_alive(Run(folder).status):
        raise TakenError(f"The run in {folder} is still going. Choose another output_dir.")


def move_aside(folder: Path) -> None:
    if _holds_run(folder):
        say(f"Moved the earlier run to {rename_as(folder.resolve(), 'old')}")


def rename_as(folder: Path, label: str) -> Path:
    """To `NAME.label-1`, or the next number that is free."""
    names = (folder.with_name(f"{folder.name}.{label}-{number}") for number in count(1))
    target = next(name for name in names if not name.exists())
    with writing(target):
        return folder.rename(target)


def _holds_run(folder: Path) -> bool:
    return any(any(folder.glob(trace)) for trace in _TRACES)
