"""Fast post-training for language models. Importing this package does not import torch."""

from __future__ import annotations

import os
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, overload

from strop.errors import StropError
from strop.garbage import collector_paused

if TYPE_CHECKING:
    from pathlib import Path

    from strop.engine import Engine
    from strop.inference.report import Report
    from strop.inference.results import Results
    from strop.inference.tasks import Classifier, Embedder, Reranker
    from strop.runs.folder import Run
    from strop.training import Estimate

__all__ = ["StropError", "evaluate", "export", "infer", "load", "load_task", "train"]

# OpenMP reads this when torch loads it. By default its idle threads spin for milliseconds, and the
# many short kernels of a step then crawl whenever another program wants a core.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
# Setups for some mirrors of the Hub set this to decades, which overflows in the Hub's HTTP client.
if (_timeout := os.environ.get("HF_HUB_ETAG_TIMEOUT", "")).isdecimal():
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(_timeout), 86400))


@overload
def train(  # type: ignore[overload-overlap]
    config: str | PathLike[str] | None = None, /, *, dry_run: Literal[True], **options: Any
) -> Estimate: ...
@overload
def train(config: str | PathLike[str] | None = None, /, **options: Any) -> Run: ...
def train(config: str | PathLike[str] | None = None, /, **options: Any) -> Run | Estimate:
    """Trains a model. Keywords are the options of `strop train`, and override the YAML `config`.

    With `dry_run`, it trains nothing, and returns an estimate of the run."""
    from strop.runs.resuming import parse_training
    from strop.training import run_training

    return run_training(parse_training(options, config))


def infer(config: str | PathLike[str] | None = None, /, **options: Any) -> Results:
    """Runs a model on every row of a dataset. Keywords are the options of `strop infer`."""
    from strop.options import parse_options
    from strop.options.inference import InferOptions

    parsed = parse_options(InferOptions, options, config)
    with collector_paused():
        from strop.inference.batch import run_inference

    return run_inference(parsed)


def evaluate(config: str | PathLike[str] | None = None, /, **options: Any) -> Report:
    """Scores a model on a dataset. Keywords are the options of `strop eval`."""
    from strop.options import parse_options
    from strop.options.inference import EvalOptions

    parsed = parse_options(EvalOptions, options, config)
    with collector_paused():
        from strop.inference.evaluation import run_evaluation

    return run_evaluation(parsed)


def load(
    model: str | PathLike[str] | None = None,
    *,
    config: str | PathLike[str] | None = None,
    **options: Any,
) -> Engine:
    """An engine for a hub name, a model folder, an adapter folder or a run folder. `model` and
    keywords override the YAML `config`."""
    from strop.options import EngineOptions, parse_options

    values = options if model is None else {"model": model, **options}
    parsed = parse_options(EngineOptions, values, config)
    with collector_paused():
        from strop.engine import load_engine

    return load_engine(parsed)


def export(config: str | PathLike[str] | None = None, /, **options: Any) -> Path:
    """Writes a merged, standalone model, and returns its folder. Keywords are the options of
    `strop export`, and override the YAML `config`."""
    from strop.options import parse_options
    from strop.options.export import ExportOptions

    parsed = parse_options(ExportOptions, options, config)
    with collector_paused():
        from strop.inference.export import run_export

    return run_export(parsed)


def load_task(model: str | PathLike[str], **options: Any) -> Embedder | Classifier | Reranker:
    """A model that embeds, classifies or reranks, as its files or `task_type` say."""
    from strop.options import parse_options
    from strop.options.tasks import TaskOptions

    parsed = parse_options(TaskOptions, {"model": model, **options})
    with collector_paused():
        from strop.inference import tasks

    return tasks.load_task(parsed)
