"""Fast post-training for language models. Importing this package does not import torch."""

from __future__ import annotations

import os
from os import PathLike
from typing import TYPE_CHECKING, Any

from strop.errors import StropError

if TYPE_CHECKING:
    from strop.engine import Engine
    from strop.runs.folder import Run

__all__ = ["StropError", "load", "train"]

# OpenMP reads this when torch loads it. By default its idle threads spin for milliseconds, and the
# many short kernels of a step then crawl whenever another program wants a core.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")


def train(config: str | PathLike[str] | None = None, /, **options: Any) -> Run:
    """Trains a model. Keywords are the options of `strop train`, and override the YAML `config`."""
    from strop.runs.resuming import parse_training
    from strop.training import run_training

    return run_training(parse_training(options, config))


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
    from strop.engine import load_engine

    return load_engine(parsed)
