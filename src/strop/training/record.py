"""What a run's config.yaml says, so that it repeats the run from any working folder."""

import json
from pathlib import Path
from typing import Any

from strop.data.preparation import Preparation
from strop.data.reading import Origin
from strop.options import TrainOptions
from strop.rl.reward_functions import describe
from strop.runs.folder import RunWriter
from strop.runs.source import Source


def recorded_config(options: TrainOptions, recorded: dict[str, Any]) -> dict[str, Any]:
    """The options that apply. `recorded` replaces their values."""
    config = dict(options) | recorded
    return {name: value for name, value in config.items() if options.applies(name)}


def portable_inputs(
    options: TrainOptions, source: Source, preparation: Preparation, writer: RunWriter
) -> dict[str, Any]:
    paths = {name: getattr(options, name) for name in ("dataset_dir", "chat_template")}
    return {
        **{name: str(Path(p).resolve()) for name, p in paths.items() if p and Path(p).exists()},
        "model": source.base if options.adapter else source.name,
        "adapter": options.adapter and source.adapter,
        "output_dir": str(writer.path),
        "overwrite_output_dir": False,
        "reward_funcs": [describe(spec) for spec in options.reward_funcs],
        "dataset": _names(preparation.origins, "dataset", writer),
        "val_dataset": _names(preparation.held_out_origins, "val_dataset", writer),
    }


def _names(origins: list[Origin], option: str, writer: RunWriter) -> list[str]:
    """Rows that were given in Python are saved in the run folder."""
    names = [origin.name for origin in origins]
    for index, origin in enumerate(origins):
        if origin.given:
            path = writer.path / f"strop-{option}{f'-{index}' if index else ''}.jsonl"
            with path.open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(cells, default=str) + "\n" for cells in origin.given)
            names[index] = str(path)
    return names
