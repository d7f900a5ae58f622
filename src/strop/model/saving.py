"""A model's trained weights, as a folder or as an update for an engine."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from strop.model.adapters import adapter_tensors, adapts_ends, as_json, save_adapter, settle_targets
from strop.model.scores import save_head, scored_inputs
from strop.model.stacking import join_factors
from strop.model.updates import WeightUpdate
from strop.model.weights import is_sharded, whole

if TYPE_CHECKING:
    from strop.model.model import Model


def save_model(model: Model, folder: Path) -> None:
    """A plain PEFT adapter or Transformers model, in fp32 so that no update is rounded away."""
    network, state = model.network, {} if model.prefix else _state(model)
    if not model.ranks.is_first:
        return
    if model.prefix:
        model.prefix.save(folder, network.name_or_path)
    elif model.adapter:
        save_adapter(network, model.adapter, state, folder)
    else:
        network.save_pretrained(folder, state_dict=state)
        network.config.dtype = torch.float32
        network.config.save_pretrained(folder)
    if model.scoring:
        save_head(network, model.scoring, folder, scored_inputs(model.renderer))
    model.renderer.save(folder)


def weight_update(model: Model) -> WeightUpdate:
    version, config = model.weights.version.updates, adapter_config(model)
    if model.prefix:
        return WeightUpdate(version, config, model.prefix.state().items())
    if model.adapter:
        tensors = adapter_tensors(model.network, model.adapter, _state(model, everywhere=True))
        return WeightUpdate(version, config, tensors.items())
    named = ((n, p) for n, p in model.network.named_parameters() if not n.startswith("score."))
    return WeightUpdate(version, None, ((n, whole(p.detach().to(model.dtype))) for n, p in named))


def adapter_config(model: Model) -> dict[str, Any] | None:
    if model.prefix:
        return as_json(model.prefix.config(model.network.name_or_path))
    if not model.adapter:
        return None
    settle_targets(model.network, model.adapter)
    return as_json(model.adapter.active_peft_config)


def _state(model: Model, everywhere: bool = False) -> dict[str, Tensor]:
    """Sharded weights that get saved are gathered on the first rank's host, or on every one's."""
    network = model.network
    named = (model.adapter or network).state_dict(keep_vars=True)
    if model.scoring and network.score.bias is not None:  # it gets a file of its own
        named = {name: tensor for name, tensor in named.items() if not name.startswith("score.")}
    saved = set(named.values())
    if model.adapter:
        ends = network.get_input_embeddings(), network.get_output_embeddings()
        saved = {p for layer in ends for p in layer.parameters()} if adapts_ends(network) else set()
    values: dict[Tensor, Tensor] = {}  # tied names get the same one, so they are still seen as tied
    for tensor in dict.fromkeys(named.values()):
        values[tensor] = model.weights.master_of(tensor).detach()
        if is_sharded(tensor) and tensor in saved:
            gathered = whole(tensor)
            if everywhere or model.ranks.is_first:
                values[tensor] = gathered.cpu()
    state = {name: values[tensor] for name, tensor in named.items()}
    if model.adapter:
        join_factors(model.adapter, state)
    return state
