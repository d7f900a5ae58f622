"""sentence-transformers' modules, from its files: hidden states to one vector."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from strop.errors import StropError
from strop.inference.tasks.files import ModelFiles
from strop.runs.source import find_file

Layer = Callable[[Tensor], Tensor]


def _weighted_mean(states: Tensor, start: int) -> Tensor:
    weights = torch.arange(start + 1, start + 1 + len(states)).to(states)
    return weights @ states / weights.sum()


# Each takes the states [tokens, width] from position `start` on.
POOLS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda states, _: states[0].clone(),
    "max": lambda states, _: states.amax(0),
    "mean": lambda states, _: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states, _: states[-1].clone(),
}
# Older files have a switch for each, in the same order.
SWITCHES = (
    "cls_token",
    "max_tokens",
    "mean_tokens",
    "mean_sqrt_len_tokens",
    "weightedmean_tokens",
    "lasttoken",
)
ACTIVATIONS = "Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid"


class Pooling:
    def __init__(self, files: ModelFiles) -> None:
        """Without modules, an encoder's mean or a causal model's last token, at length 1."""
        self.modes = ["mean" if files.is_encoder else "lasttoken"]
        self.includes_prompt = True
        self.layers: list[Layer] = [] if files.modules else [F.normalize]
        names = [name for name, _ in files.modules]
        for place, (name, folder) in enumerate(files.modules):
            if name not in [["Transformer"], ["Pooling"], ["Dense", "Normalize"]][min(place, 2)]:
                raise StropError(
                    f"Strop can't run the module {name} of {files.source.name}. It runs "
                    "Transformer, then Pooling, and then any of Dense and Normalize."
                )
            if name == "Pooling":
                self._read_modes(_settings(files, folder))
            elif name == "Dense":
                self.layers.append(_dense(files, folder))
            elif name == "Normalize":
                self.layers.append(F.normalize)
        if names == ["Transformer"]:
            raise StropError(f"{files.source.name} has no Pooling module, so it is no embedder.")

    def pool(self, states: Tensor, start: int) -> Tensor:
        start = min(start, len(states) - 1)
        return torch.cat([POOLS[mode](states[start:].float(), start) for mode in self.modes])

    def finish(self, vectors: Tensor) -> Tensor:
        vectors = vectors.float().cpu()
        for layer in self.layers:
            vectors = layer(vectors)
        return vectors

    def _read_modes(self, settings: dict[str, Any]) -> None:
        pairs = zip(POOLS, SWITCHES, strict=True)
        switched = [mode for mode, switch in pairs if settings.get(f"pooling_mode_{switch}")]
        modes = settings.get("pooling_mode") or switched or "mean"
        self.modes = [str(mode) for mode in (modes if isinstance(modes, list) else [modes])]
        self.includes_prompt = settings.get("include_prompt", True)
        if unknown := [mode for mode in self.modes if mode not in POOLS]:
            raise StropError(f"The pooling mode {unknown[0]} is none of {', '.join(POOLS)}.")


def _settings(files: ModelFiles, folder: str) -> dict[str, Any]:
    if not (settings := files.read(f"{folder}/config.json")):
        raise StropError(f"{files.source.name} lacks {folder}/config.json.")
    return settings


def _dense(files: ModelFiles, folder: str) -> Layer:
    settings, file = _settings(files, folder), f"{folder}/model.safetensors"
    if not (path := find_file(files.source.holder(file), file)):
        raise StropError(f"{files.source.name} lacks {file}. Strop loads only safetensors.")
    name = settings.get("activation_function", "Tanh").rpartition(".")[2]
    if name not in ACTIVATIONS:
        raise StropError(f"The activation {name} of {folder} is none of {', '.join(ACTIVATIONS)}.")
    weights = {key: value.float() for key, value in load_file(path).items()}
    weight, activation = weights["linear.weight"], getattr(nn, name)()
    bias = weights["linear.bias"] if settings.get("bias", True) else None

    def dense(x: Tensor) -> Tensor:
        out = activation(F.linear(x, weight, bias))
        if not settings.get("use_residual"):
            return out
        return out + (x if x.shape == out.shape else F.linear(x, weights["residual.weight"]))

    return dense
