"""What the forms offer to pick from."""

import os
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from strop.data.layouts import read_conversation
from strop.data.reading import find_origins
from strop.data.reading.catalog import read_catalog
from strop.data.reading.files import CATALOG, SUFFIXES, kind_of
from strop.errors import StropError
from strop.options import DataOptions
from strop.runs.checkpoints import checkpoint_name, saved_steps
from strop.runs.folder import FINAL, STATUS, Run
from strop.ui.folders import EXPORTS, UPLOADS, Folders

DEEPEST, MOST_FILES, ROWS_TRIED = 4, 500, 5
_MODEL_FILES = {"config.json", "adapter_config.json"}


def run_folders(folders: Folders) -> list[Path]:
    return [
        folder
        for folder, files in _walk(folders.runs)
        if STATUS in files and folder != folders.runs
    ]


def datasets(folders: Folders, stage: str, task_type: str = "causal_lm") -> list[str]:
    """Those whose first rows fit the stage."""
    found = (
        folder / name
        for top in (folders.runs / UPLOADS, folders.datasets)
        for folder, files in _walk(top)
        if not _MODEL_FILES & {*files} and STATUS not in files
        for name in files
        if kind_of(name) in SUFFIXES and name != CATALOG
    )
    files = {folders.offered("dataset", path): path for path in islice(found, MOST_FILES)}
    entries: dict[str, Path] = {}
    with suppress(StropError):  # the form says what is wrong with it, once a dataset is chosen
        entries = dict.fromkeys(read_catalog(folders.datasets), folders.datasets / CATALOG)
    return [
        name
        for name, path in (entries | files).items()
        if path.exists()
        and _fits(
            name if name in entries else str(path),
            folders.datasets,
            stage,
            task_type,
            path.stat().st_mtime_ns,
        )
    ]


def models(folders: Folders) -> list[str]:
    """Runs, newest first, then local folders, and then those that the hub's cache has."""
    runs = sorted(run_folders(folders), key=lambda run: -run.stat().st_mtime)
    tuned = [run if (run / FINAL).is_dir() else last_checkpoint(run) for run in runs]
    tops = folders.runs / EXPORTS, *folders.models
    local = [folder for top in tops for folder, files in _walk(top) if _MODEL_FILES & {*files}]
    cached = sorted(path.name for path in Path(HF_HUB_CACHE).glob("models--*"))
    names = [folders.offered("model", path) for path in filter(None, [*tuned, *local])]
    return names + [name.removeprefix("models--").replace("--", "/") for name in cached]


def reward_models(folders: Folders) -> list[str]:
    def is_one(run: Path) -> bool:
        with suppress(Exception):
            return (run / FINAL).is_dir() and Run(run).config["stage"] == "rm"
        return False

    return [folders.short_name(run) for run in filter(is_one, run_folders(folders))]


def last_checkpoint(run: Path) -> Path | None:
    return run / checkpoint_name(steps[-1]) if (steps := saved_steps(run)) else None


@lru_cache(maxsize=4096)
def _fits(dataset: str, catalog: Path, stage: str, task_type: str, changed: int) -> bool:
    options = DataOptions.model_construct(
        dataset=[dataset], dataset_dir=str(catalog), stage=stage, task_type=task_type
    )
    with suppress(StropError):
        (origin,) = find_origins(options)
        if not origin.paths:  # on the hub, and not worth a download
            return True
        with closing(origin.rows()) as rows:  # type: ignore[type-var]
            for row in islice(rows, ROWS_TRIED):
                with suppress(StropError, RecursionError):
                    read_conversation(row.cells, origin.spelling, options.task)
                    return True
    return False


def _walk(top: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder with its files. It goes into neither runs nor hidden folders."""
    for name, below, files in os.walk(top, followlinks=True):
        is_last = STATUS in files or len(Path(name).relative_to(top).parts) == DEEPEST
        below[:] = [] if is_last else sorted(filter(_is_shown, below))
        yield Path(name), sorted(filter(_is_shown, files))


def _is_shown(name: str) -> bool:
    """A name that is not UTF-8 can't be sent to the page."""
    return not name.startswith(".") and name.encode(errors="ignore").decode() == name
