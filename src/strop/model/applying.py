"""Puts a trainer's update into a frozen model."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from strop.data.renderer import Renderer
from strop.errors import StropError
from strop.model.head import Head
from strop.model.loading import load_model
from strop.model.model import Model
from strop.model.sharing import drop_layouts
from strop.options import EngineOptions
from strop.runs.source import ADAPTER_WEIGHTS, Source


@torch.no_grad()
def overwrite_weights(model: Model, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """In place. The embeddings may change their size, and then `with_new_head` has to follow."""
    network = model.network
    drop_layouts(model)
    unwritten = dict(network.named_parameters())
    for name, tensor in tensors:
        if (parameter := unwritten.get(name)) is None:
            raise StropError(f"The update has {name} twice, or the model has no such weight.")
        is_embedding = parameter is network.get_input_embeddings().weight
        if is_embedding and _differs_in_added_tokens(tensor, parameter, model.renderer):
            with torch.random.fork_rng(devices=[]):
                network.resize_token_embeddings(len(tensor), mean_resizing=False)
            resized = dict(network.requires_grad_(False).named_parameters())
            unwritten = {other: resized[other] for other in unwritten}
        if tensor.shape != (parameter := unwritten.pop(name)).shape:
            raise StropError(
                f"The update's {name} has the shape {list(tensor.shape)}, "
                f"and the model's has {list(parameter.shape)}."
            )
        parameter.copy_(tensor)
    _require_none(unwritten, "lacks")


def with_new_head(model: Model) -> Model:
    bypass = getattr(model.decoder, "with_head", False)
    return replace(model, head=Head(model.network, model.kernels, model.weights.version, bypass))


@torch.no_grad()
def overwrite_adapter(model: Model, state: dict[str, Tensor]) -> None:
    """In place, with tensors of the names and shapes that the model was loaded with."""
    if model.prefix:
        model.prefix.weight.copy_(state["prompt_embeddings"].view_as(model.prefix.weight))
        return
    from peft import set_peft_model_state_dict

    set_peft_model_state_dict(model.adapter, state)
    if any(name.endswith("base_layer.weight") for name in state):  # the embeddings came along
        drop_layouts(model, head_only=True)


def load_with_adapter(
    base: Source,
    config: dict[str, Any],
    state: dict[str, Tensor],
    renderer: Renderer,
    options: EngineOptions,
) -> Model:
    """By way of files, so that it is the very model that the saved adapter would give."""
    with TemporaryDirectory(prefix="strop-adapter-") as folder:
        own = config | {"base_model_name_or_path": base.base}
        Path(folder, "adapter_config.json").write_text(json.dumps(own))
        save_file(state, Path(folder, ADAPTER_WEIGHTS), metadata={"format": "pt"})
        try:
            model = load_model(replace(base, adapter=folder), renderer, options)
        except StropError as error:
            raise StropError(str(error).replace(folder, "in the update")) from error
    expected = {name for name, _ in model.weight_update().tensors}
    _require_none(expected - state.keys(), "lacks")
    _require_none(state.keys() - expected, "has unknown")
    return model


def _differs_in_added_tokens(new: Tensor, old: Tensor, renderer: Renderer) -> bool:
    is_as_wide = new.shape[1:] == old.shape[1:]
    return is_as_wide and len(new) != len(old) and len(new) >= len(renderer.tokenizer)


def _require_none(names: Iterable[str], problem: str) -> None:
    if found := sorted(names):
        raise StropError(f"The update {problem} weights, such as {found[0]}.")
