"""Tells whether a trainer and a server start from the same model."""

import json
import zlib
from dataclasses import replace
from typing import Any

from strop.errors import StropError
from strop.options import EngineOptions
from strop.options.rollout import PROTOCOL
from strop.runs.source import Source, find_file, loading


def describe(source: Source, options: EngineOptions) -> dict[str, Any]:
    """By content, since another machine may have the model under another name."""
    with loading(source.base):
        path = find_file(source.base, "config.json")
        config = json.loads(path.read_bytes()) if path else {}
        settings = zlib.crc32(json.dumps(config, sort_keys=True).encode())
        if not find_file(source.base, "model.safetensors"):  # a hub model may not be here yet
            index = find_file(source.base, "model.safetensors.index.json")
            for shard in {*json.loads(index.read_bytes())["weight_map"].values()} if index else ():
                find_file(source.base, shard)
        weights = replace(source, adapter=None).fingerprint()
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
            "Give both the same."
        )
