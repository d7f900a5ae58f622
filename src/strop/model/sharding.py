"""FSDP2: each rank holds some rows of every large weight, and a layer is whole while it runs."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from transformers import GradientCheckpointingLayer

from strop.errors import StropError
from strop.model.decoder import rope_depends_on_length
from strop.ranks import Ranks

_OF_AN_ADAPTER = re.compile(r"lora_|modules_to_save|trainable_tokens")


def to_be_sharded(network: nn.Module) -> set[nn.Parameter]:
    """Adapters, norms and biases are small, and stay whole on every rank."""
    named = network.named_parameters()
    return {p for name, p in named if p.dim() > 1 and not _OF_AN_ADAPTER.search(name)}


def make_mesh(ranks: Ranks, device: torch.device) -> Any:
    return init_device_mesh(device.type, (ranks.size,))


class Shards(nn.Module):
    """FSDP's root. It holds what is outside the layers: the embeddings and the head."""

    def __init__(self, network: Any, mesh: Any, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        if rope_depends_on_length(network.config.get_text_config()):
            raise StropError("A model with LongRoPE can't be sharded. Set fsdp to false.")
        self.network, network.is_sharded = network, True
        whole = set(network.parameters()) - to_be_sharded(network)
        for parameter in whole:
            parameter.data = parameter.data.to(device)
        policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        shard = partial(fully_shard, mesh=mesh, mp_policy=policy, ignored_params=whole)
        layers = [m for m in network.modules() if isinstance(m, GradientCheckpointingLayer)]
        self._units: list[Any] = [*reversed(layers), self]  # inner ones first
        for unit in self._units:
            # The head is read after the root's forward has returned.
            shard(unit, reshard_after_forward=unit is not self)
            unit.set_gradient_divide_factor(1.0)  # objectives divide by the whole batch's totals
            unit.set_force_sum_reduction_for_comms(True)
            unit.gathered = _call
            register_fsdp_forward_method(unit, "gathered")

    def forward[T](self, work: Callable[..., T], *arguments: Any) -> T:
        """Anything that runs the network goes through here, equally often on every rank."""
        result = work(*arguments)
        if torch.is_grad_enabled() and isinstance(result, Tensor):
            result.requires_grad_()  # if only the head is trained, FSDP must still see the backward
        return result

    def release(self) -> None:
        """After the last pass, so that no whole weight outlives an update."""
        for unit in self._units:
            unit.reshard()


def _call[T](work: Callable[..., T], *arguments: Any) -> T:
    return work(*arguments)
