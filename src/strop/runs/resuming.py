"""`resume`: a run goes on with the options that it started with."""

import json
import os
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from strop.console import say
from strop.errors import StropError, located
from strop.options import TrainOptions, parse_options
from strop.options.engines import CHANGE_RESULTS, OutsideOptions
from strop.options.foreign.settings import plain
from strop.options.parsing import check_options
from strop.options.progress import CheckpointOptions
from strop.options.reporting import ReportOptions
from strop.options.scaling import RankOptions, SamplerOptions
from strop.paths import exists
from strop.runs.checkpoints import saved_steps
from strop.runs.damage import damage_in
from strop.runs.folder import CONFIG, FINAL, STATUS, Progress, Run, check_config
from strop.runs.source import ADAPTER_WEIGHTS, SETTINGS

# These don't change what is learnt, or are checked in other ways: the data by its fingerprint.
# Code may change, since a reward that raised has to be mended.
_MAY_CHANGE = {
    *CheckpointOptions.model_fields,
    *ReportOptions.model_fields,
    *RankOptions.model_fields,
    *OutsideOptions.model_fields.keys() - CHANGE_RESULTS,
    *SamplerOptions.model_fields.keys() - {"async_generate"},
    *("output_dir", "overwrite_output_dir", "device", "trust_remote_code"),
    *("micro_batch_tokens", "gradient_checkpointing"),
    *("infer_backend", "kv_cache_tokens", "max_batch_size", "max_step_tokens"),
    *("dataset", "val_dataset", "dataset_dir", "chat_template"),
    *("reward_funcs", "eval_metrics", "tools", "environment", "reward_timeout", "tool_timeout"),
}
_MODELS = ("model", "adapter", "reward_model")


def parse_training(values: Mapping[str, Any], config: str | PathLike[str] | None) -> TrainOptions:
    """With `resume`, `output_dir` is enough: its own config gives the rest."""
    # Unlike `Path`, this leaves an unknown user's `~name` as it is.
    folder = Path(os.path.expanduser(values.get("output_dir") or ""))  # noqa: PTH111
    is_complete = config or {"model", "dataset"} <= values.keys()
    resumes = plain(values.get("resume")) not in (None, False)  # a flag's value is still text
    if resumes and values.get("output_dir") and not is_complete:
        if not exists(folder / CONFIG) and values.keys() <= {"resume", "output_dir"}:
            raise StropError(f"There is no run to resume in {folder}.")
        if (folder / CONFIG).exists() and "model_name_or_path" not in values:
            check_config(folder)
            config = folder / CONFIG
    return parse_options(TrainOptions, values, config)


def is_resumable(folder: Path) -> bool:
    return exists(folder / STATUS)


def has_finished(folder: Path) -> bool:
    if Progress.of(folder).state != "finished":
        return False
    if damage := _missing_from(folder / FINAL) or damage_in(sorted((folder / FINAL).glob("*"))):
        say(f"The model in {folder / FINAL} is damaged, and is made again: {damage}.")
    return not damage


def _missing_from(model: Path) -> str | None:
    """As after a copy that stopped between two files."""
    names = {path.name for path in model.glob("*")}
    needed = {"config.json", "model.safetensors"}
    if "adapter_config.json" in names:
        needed = {ADAPTER_WEIGHTS}
    elif (index := model / "model.safetensors.index.json").exists() and not damage_in([index]):
        needed = {"config.json", *json.loads(index.read_bytes())["weight_map"].values()}
    missing = {*needed, "tokenizer_config.json", SETTINGS} - names
    return "it lacks some of its files" if missing else None


def as_started(options: TrainOptions, folder: Path) -> TrainOptions:
    has_begun = Progress.of(folder).step or saved_steps(folder)  # the status may be damaged
    if not (folder / CONFIG).exists() or not has_begun:  # nothing binds it yet
        return options
    saved = Run(folder).config
    with located(str(folder / CONFIG)):
        started = check_options(TrainOptions, saved, {})
    given = {name: getattr(options, name) for name in options.model_fields_set}
    for name, value in given.items():
        is_free = name in _MAY_CHANGE or name not in saved or value in (None, "auto")
        if not is_free and not _same(name, value, getattr(started, name)):
            raise StropError(
                f"The run in {folder} started with {name} {saved[name]}, so it can't be resumed "
                f"with {value}. Leave that option out, or choose another output_dir."
            )
    changes = {n: v for n, v in given.items() if n in _MAY_CHANGE and v not in (None, "auto")}
    settings = check_options(TrainOptions, saved | changes, {})
    return with_rows_moved(settings, Path(started.output_dir or folder), folder)


def with_rows_moved(options: TrainOptions, before: Path, now: Path) -> TrainOptions:
    """Rows from Python are in the run's folder, wherever that is now."""

    def moved(item: Any) -> Any:
        is_inside = isinstance(item, str) and Path(item).parent == before
        return str(now / Path(item).name) if is_inside else item

    names = "dataset", "val_dataset"
    return options.model_copy(update={n: list(map(moved, getattr(options, n))) for n in names})


def _same(name: str, given: Any, saved: Any) -> bool:
    if name in _MODELS and saved and Path(given).exists():
        return Path(saved) in (Path(given).resolve(), Path(given, "final").resolve())
    return bool(given == saved)
