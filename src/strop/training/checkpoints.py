"""Writes and reads all that a run needs to go on as if it had never stopped."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from strop.errors import StropError, first_line, writing
from strop.model import Model
from strop.runs.checkpoints import FACTS, TENSORS, shard_name, tensor_files
from strop.runs.folder import FORMAT_VERSION
from strop.training.optimizer import Optimizer
from strop.training.stages import State


def write_checkpoint(
    folder: Path, model: Model, optimizer: Optimizer, facts: dict[str, Any], state: State
) -> None:
    """Of a sharded model, every rank writes its own rows. The first writes all else."""
    model.save(folder)
    ranks, rows = model.ranks, model.weights.rows
    parts = {"weights": model.weights.masters, "optimizer": optimizer.state()}
    if ranks.is_first:
        parts["stage"] = {name: torch.from_numpy(array) for name, array in state.arrays().items()}
    whole: dict[str, Tensor] = {}
    shard: dict[str, Tensor] = {}
    for part, named in parts.items():
        for name, tensor in named.items():
            is_shard = _weight_of(f"{part}/{name}") in rows and tensor.dim()
            # Some weights are views of one joined matrix, which safetensors would refuse.
            on_host = tensor.detach().to("cpu", copy=part == "weights").contiguous()
            (shard if is_shard else whole)[f"{part}/{name}"] = on_host
    if rows:
        ranks.gather(None)  # the first rank has made the folder
        ranks.each(lambda: _write_shard(shard, folder / shard_name(ranks.rank)))
        facts = facts | {"shards": ranks.size}
    if ranks.is_first:
        save_file(whole, folder / TENSORS)
        facts = {"format_version": FORMAT_VERSION} | facts | {"stage": state.facts}
        (folder / FACTS).write_text(json.dumps(facts, indent=2))


def restore_weights(folder: Path, model: Model) -> dict[str, dict[str, Tensor]]:
    """Returns the checkpoint's other parts. Any number of ranks may have written it."""
    parts: dict[str, dict[str, Tensor]] = {"weights": {}, "optimizer": {}, "stage": {}}
    try:
        with ExitStack() as stack:
            pieces: dict[str, list[Any]] = {}
            for path in tensor_files(folder):
                file = stack.enter_context(safe_open(path, "pt"))
                for key in file.keys():  # noqa: SIM118
                    pieces.setdefault(key, []).append(file.get_slice(key))
            for key, found in pieces.items():
                part, name = key.split("/", 1)
                parts[part][name] = _rows_of(found, model.weights.rows.get(_weight_of(key)))
    except (OSError, SafetensorError) as error:
        raise StropError(
            f"Can't read the checkpoint {folder}: {first_line(error)}. Restore it from a copy."
        ) from None
    saved, masters = parts.pop("weights"), model.weights.masters
    if {n: t.shape for n, t in saved.items()} != {n: t.shape for n, t in masters.items()}:
        raise StropError(f"The checkpoint {folder} is of another model, or another tuning method.")
    with torch.no_grad():
        for name, master in masters.items():
            master.copy_(saved[name])
    model.weights.publish()
    return parts


def _weight_of(key: str) -> str:
    """Keys are `weights/NAME` and `optimizer/NAME/KIND`."""
    return key.split("/")[1]


def _write_shard(tensors: dict[str, Tensor], path: Path) -> None:
    with writing(path):
        save_file(tensors, path)


def _rows_of(pieces: list[Any], wanted: range | None) -> Tensor:
    """Of the tensor that the pieces make, one below the other. Only these rows are read."""
    if not pieces[0].get_shape() or (wanted is None and len(pieces) == 1):
        return pieces[0][...]
    parts, first = [], 0
    for piece in pieces:
        start, stop = (0, None) if wanted is None else (wanted.start - first, wanted.stop - first)
        parts.append(piece[...][max(start, 0) : stop and max(stop, 0)])
        first += piece.get_shape()[0]
    return torch.cat(parts)
