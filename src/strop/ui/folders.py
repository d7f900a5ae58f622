"""What the page may reach. A name from a form becomes a path in a given folder, or is refused."""

import glob
import hashlib
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from strop.data.reading.catalog import read_catalog
from strop.data.reading.files import SUFFIXES, kind_of
from strop.errors import StropError
from strop.options.ui import UiOptions
from strop.paths import is_dir

MODELS = "model", "adapter", "reward_model", "base_model", "speculative_model", "chat_template"
DATASETS = "dataset", "val_dataset"
CODE = "reward_funcs", "eval_metrics", "metric", "tools", "environment"
UPLOADS, EXPORTS, EVALUATIONS = "uploads", "exports", "evaluations"
_RUNS_CODE = re.compile(r"trust_remote_code|\w+_engine_kwargs|vllm_speculative_config")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(:[\w.-]+)?(@[\w.-]+)?")
_COUNT = re.compile(r"#\d+$")


def is_entry(dataset: str, catalog: Path) -> bool:
    """Of that folder's dataset_info.json."""
    return _COUNT.sub("", dataset) in read_catalog(catalog)


def _absolute(path: str | Path) -> Path:
    """Links are not followed: only whoever owns a folder can put one in it."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


class Folders:
    def __init__(self, options: UiOptions) -> None:
        self.datasets, self.runs = _absolute(options.dataset_dir), _absolute(options.runs_dir)
        self.models = [_absolute(folder) for folder in options.model_dir]
        self._given = self.datasets, self.runs, *self.models
        self.allows_code = options.allow_code
        named = [self.datasets] * ("dataset_dir" in options.model_fields_set)
        if missing := [folder for folder in named + self.models if not is_dir(folder)]:
            raise StropError(f"There is no folder at {missing[0]}.")
        try:
            self.runs.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StropError(f"Can't use {self.runs} for runs: {error.strerror}.") from None

    def resolved(self, name: str, value: Any, catalog: Path | None = None) -> Any:
        """An option's value, with its paths made absolute. `catalog` is the `dataset_dir`."""
        if isinstance(value, list):
            return [self.resolved(name, item, catalog) for item in value]
        runs_code = _RUNS_CODE.fullmatch(name) or (name in CODE and value == "code_tests")
        if runs_code and not self.allows_code:
            raise StropError("This can run any code, so it needs `strop ui --allow_code`.")
        if name in MODELS:
            return self._found(value, value, [self.runs, *self.models, self.datasets])
        if name in DATASETS:
            return self._dataset(value, catalog or self.datasets)
        if name == "dataset_dir":
            return self._found(value, value, [self.datasets], may_be_on_hub=False)
        if name in CODE and ":" in value:
            file, _, function = value.rpartition(":")
            if not file.endswith(".py"):  # no upload does
                raise StropError(f"{value} should be written as file.py:name.")
            return f"{self._found(file, file, [self.datasets], may_be_on_hub=False)}:{function}"
        if name == "adapters":
            label, mark, path = value.partition("=") if "=" in value else ("", "", value)
            return f"{label}{mark}{self.resolved('model', path)}"
        return str(self.among_runs(value)) if name == "output_dir" else value

    def among_runs(self, name: str) -> Path:
        """A place to write to, or a run to look at."""
        typed = _absolute(name)
        is_whole = self.runs in typed.parents and not (self.runs / name).exists()
        path = typed if is_whole else _absolute(self.runs / os.path.expanduser(name))  # noqa: PTH111
        if self.runs not in path.parents:
            raise StropError(f"{name} is outside the folder of runs, {self.runs}.")
        if any(part.startswith(".") for part in path.relative_to(self.runs).parts):
            raise StropError(f"{name} is a hidden folder. Choose a name without a leading dot.")
        return path

    def short_name(self, path: str | Path) -> str:
        """For showing. See `offered`."""
        for folder in self.runs, *self.models, self.datasets:
            if folder in Path(path).parents:
                return Path(path).relative_to(folder).as_posix()
        return str(path)

    def offered(self, name: str, path: str | Path) -> str:
        """The short name, unless this option would take it for something else."""
        with suppress(StropError, ValueError):
            if self.resolved(name, short := self.short_name(path)) == str(path):
                return short
        return str(path)

    def check_file(self, name: str) -> None:
        """For one that is opened as it is written."""
        if not self._is_given(_absolute(name)):
            raise StropError(f"{name} is outside the folders that this page may reach.")

    def keep_upload(self, upload: Path) -> str:
        """Its name gets a prefix, so it can't pass for a model's config or a dataset_info.json."""
        if kind_of(upload.name) not in SUFFIXES:
            raise StropError(f"Can't read {upload.name}: save it as one of {', '.join(SUFFIXES)}.")
        try:
            with upload.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()[:8]
            if not (target := self.runs / UPLOADS / f"{digest}-{upload.name}").exists():
                target.parent.mkdir(exist_ok=True)
                Path(shutil.move(upload, target.with_name(f".{digest}.partial"))).replace(target)
        except OSError as error:
            raise StropError(f"Can't keep {upload.name}: {error.strerror}.") from None
        return self.short_name(target)

    def _is_given(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self._given))

    def _dataset(self, text: str, catalog: Path) -> str:
        if is_entry(text, catalog):
            return text
        name = _COUNT.sub("", text)
        count = text.removeprefix(name)
        return self._found(name, re.sub(r"@\w+$", "", name), [catalog, self.runs]) + count

    def _found(self, text: str, stem: str, starts: list[Path], may_be_on_hub: bool = True) -> str:
        """`stem` is the part of the text that names files. It may be a pattern."""
        for start in *starts, Path():
            path, files = (_absolute(start / os.path.expanduser(n)) for n in (text, stem))  # noqa: PTH111
            is_given = self._is_given(path) and self._is_given(files)
            matches = glob.iglob(str(files), recursive=True)  # noqa: PTH207
            if is_given and (os.path.lexists(path) or next(matches, None)):
                return str(path)
        # A job would prefer what has that name in the working folder.
        is_local = any(map(os.path.lexists, (text, stem, text.partition("/")[0])))
        is_hub_name = _HUB_NAME.fullmatch(text) and kind_of(text) not in SUFFIXES
        if may_be_on_hub and is_hub_name and not is_local:
            return text
        raise StropError(
            f"There is no {text} in the folders that this page may reach: "
            f"{', '.join(map(str, self._given))}. `strop ui --help` says how to give it others."
        )
