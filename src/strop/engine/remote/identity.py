"""Tells whether a trainer and a server start from the same model."""

import json
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from strop.errors import StropError
from strop.options import EngineOptions
from strop.options.rollout import PROTOCOL
from strop.runs.source import Source, find_file, loading

_INCIDENTAL = "transformers_version", "_name_or_path"


def describe(source: Source, options: EngineOptions) -> dict[str, Any]:
    """By content, since another machine may have the model under another name."""
    with loading(source.base):
        path = find_file(source.base, "config.json")
        config = json.loads(path.read_bytes()) if path else {}
        config = {name: value for name, value in config.items() if name not in _INCIDENTAL}
        settings = zlib.crc32(json.dumps(config, sort_keys=True).encode())
        weights = sum(map(_checksum, _weight_files(source.base))) % 2**32
    return {
        "model": source.base,
        "fingerprint": f"{settings:08x}{weights:08x}",
        "quantization_bit": options.quantization_bit,
    }


def require_match(mine: dict[str, Any], theirs: dict[str, Any], server: str) -> None:
    if theirs.get("protocol") != PROTOCOL:
        raise StropError(f"{server} runs another version of Strop. Install the same on both.")
    if theirs["fingerprint"] != mine["fingerprint"]:
        raise StropError(
            f"{server} has loaded {theirs['model']}, whose files are not those of this run's base "
            f"model. Start it with --model {mine['model']}."
        )
    if (bits := mine["quantization_bit"]) != (others := theirs["quantization_bit"]):
        raise StropError(
            f"{server} has quantization_bit {others or 'none'}, and this run has {bits or 'none'}. "
            "Give both the same. On the server, it needs the built-in engine."
        )


def _weight_files(model: str) -> list[Path]:
    """Only those that are loaded: one copy of a model may have others beside them."""
    if whole := find_file(model, "model.safetensors"):
        return [whole]
    index = find_file(model, "model.safetensors.index.json")
    names = set(json.loads(index.read_bytes())["weight_map"].values()) if index else set()
    return [path for name in names if (path := find_file(model, name))]


def _checksum(path: Path) -> int:
    """Of some rows of every tensor."""
    total = 0
    with safe_open(path, "pt") as file:
        for name in file.keys():  # noqa: SIM118
            shape = (part := file.get_slice(name)).get_shape()
            rows = part[:: max(shape[0] // 4, 1)] if len(shape) > 1 else file.get_tensor(name)
            data = rows.flatten().contiguous().view(torch.uint8).numpy().tobytes()
            total += zlib.crc32(name.encode() + data)
    return total
