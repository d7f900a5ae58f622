"""What a run's config.yaml says, so that it repeats the run from any working folder."""

import json
from pathlib import Path
from typing import Any

from strop.data.preparation import Preparation
from strop.data.reading import Origin
from strop.options import TrainOptions
from strop.rl.reward_functions import describe
from strop.runs.source import Source
from strop.runs.writer import NullWriter, RunWriter

_PATHS = ("dataset_dir", "chat_template", "reward_model")
_CODE = ("reward_funcs", "eval_metrics", "tools")


def recorded_config(options: TrainOptions, recorded: dict[str, Any]) -> dict[str, Any]:
    """The options that apply. `recorded` replaces their values."""
    config = dict(options) | recorded
    return {name: value for name, value in config.items() if options.applies(name)}


def portable_inputs(
    options: TrainOptions, source: Source, preparation: Preparation, writer: RunWriter
) -> dict[str, Any]:
    paths = {name: getattr(options, name) for name in _PATHS}
    return {
        **{name: str(Path(p).resolve()) for name, p in paths.items() if p and Path(p).exists()},
        "model": source.base if options.adapter else source.name,
        "adapter": options.adapter and source.adapter,
        "output_dir": str(writer.path),
        "overwrite_output_dir": False,
        "resume": False,
        **{name: [describe(spec) for spec in getattr(options, name)] for name in _CODE},
        "environment": options.environment and describe(options.environment),
        "dataset": _names(preparation.origins, "dataset", writer),
        "val_dataset": _names(preparation.held_out_origins, "val_dataset", writer),
    }


def files_read(options: TrainOptions, source: Source, preparation: Preparation) -> list[Path]:
    specs = [options.environment, *(spec for name in _CODE for spec in getattr(options, name))]
    code = [describe(spec).rpartition(":")[0] for spec in specs if spec]
    others = source.base, source.name, *(getattr(options, name) for name in _PATHS), *code
    data = [path for origin in preparation.all_origins for path in origin.paths]
    return data + [Path(name) for name in others if name]


def save_given_rows(preparation: Preparation, writer: RunWriter) -> None:
    for option, origins in (
        ("dataset", preparation.origins),
        ("val_dataset", preparation.held_out_origins),
    ):
        for origin, name in zip(origins, _names(origins, option, writer), strict=True):
            if origin.given and not isinstance(writer, NullWriter):
                with writer.publishing(Path(name).name) as draft, draft.open("w") as file:
                    file.writelines(json.dumps(cells, default=str) + "\n" for cells in origin.given)


def _names(origins: list[Origin], option: str, writer: RunWriter) -> list[str]:
    """Rows that were given in Python get a file in the run folder."""
    return [
        str(writer.path / f"strop-{option}{f'-{index}' if index else ''}.jsonl")
        if origin.given
        else origin.name
        for index, origin in enumerate(origins)
    ]
