"""Writes and reads all that a run needs to go on as if it had never stopped."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from strop.errors import StropError
from strop.model import Model
from strop.runs.checkpoints import FACTS, TENSORS, damaged
from strop.runs.folder import FORMAT_VERSION
from strop.training.optimizer import Optimizer


def write_checkpoint(
    folder: Path,
    model: Model,
    optimizer: Optimizer,
    facts: dict[str, Any],
    arrays: dict[str, np.ndarray],
) -> None:
    model.save(folder)
    parts = {
        "weights": model.weights.masters,
        "optimizer": optimizer.state(),
        "stage": {name: torch.from_numpy(array) for name, array in arrays.items()},
    }
    # Some weights are views of one joined matrix, which safetensors would refuse.
    tensors = {
        f"{part}/{name}": tensor.detach().to("cpu", copy=part == "weights").contiguous()
        for part, named in parts.items()
        for name, tensor in named.items()
    }
    save_file(tensors, folder / TENSORS)
    (folder / FACTS).write_text(json.dumps({"format_version": FORMAT_VERSION} | facts, indent=2))


def restore_weights(folder: Path, model: Model) -> dict[str, dict[str, Tensor]]:
    """Returns the checkpoint's other parts."""
    parts: dict[str, dict[str, Tensor]] = {"weights": {}, "optimizer": {}, "stage": {}}
    try:
        for key, tensor in load_file(folder / TENSORS).items():
            part, name = key.split("/", 1)
            parts[part][name] = tensor
    except (OSError, SafetensorError) as error:
        raise damaged(folder, error) from None
    saved, masters = parts.pop("weights"), model.weights.masters
    if {n: t.shape for n, t in saved.items()} != {n: t.shape for n, t in masters.items()}:
        raise StropError(f"The checkpoint {folder} is of another model, or another tuning method.")
    with torch.no_grad():
        for name, master in masters.items():
            master.copy_(saved[name])
    model.weights.publish()
    return parts
