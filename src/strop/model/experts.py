"""Runs MoE experts with their adapters unmerged.

PEFT adds the update to the whole stack of experts in each call, where bf16 rounds a small one away.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from strop.model.noise import SeededDropout

WEIGHTS = {"gate_up_proj", "down_proj"}


def keep_experts_unmerged(network: Any) -> None:
    """Experts of any other shape are left to PEFT."""
    for name, outermost in network.named_modules():
        if not hasattr(outermost, "parameter_name") or name.endswith(".base_layer"):
            continue
        adapters, experts = {}, outermost
        while hasattr(experts, "parameter_name"):  # PEFT nests one wrapper per weight
            adapters[experts.parameter_name], experts = experts, experts.base_layer
        is_usual = hasattr(experts, "_apply_gate") and not getattr(experts, "is_transposed", False)
        if is_usual and {own for own, _ in experts.named_parameters()} == WEIGHTS:
            outermost.forward = partial(_run, experts, adapters)


def _run(
    experts: Any, adapters: dict[str, Any], x: Tensor, chosen: Tensor, shares: Tensor
) -> Tensor:
    """`chosen` and `shares` are [tokens, experts per token]."""
    order = chosen.flatten().argsort(stable=True)
    counts = chosen.flatten().bincount(minlength=experts.num_experts).tolist()
    inputs = x.repeat_interleave(chosen.shape[1], 0)[order]  # its gradient adds up in a fixed order
    inner = _project(inputs, counts, experts.gate_up_proj, adapters.get("gate_up_proj"))
    outputs = _project(
        experts._apply_gate(inner), counts, experts.down_proj, adapters.get("down_proj")
    )
    outputs = outputs[order.argsort()].unflatten(0, chosen.shape)
    return (outputs * shares[..., None]).sum(1).to(x.dtype)


def _project(x: Tensor, counts: list[int], weights: Tensor, adapter: Any | None) -> Tensor:
    """The rows of `x` are sorted by expert, and `counts` says how many each has."""
    out = _each_expert(x, counts, weights)
    if adapter is None:
        return out
    ((name, down),) = adapter.lora_A.items()
    downs = down.weight.unflatten(0, (len(counts), -1))
    ups = adapter.lora_B[name].weight.unflatten(1, (-1, len(counts))).permute(2, 0, 1)
    if isinstance(dropout := adapter.lora_dropout[name], SeededDropout):
        x = dropout(x)
    update = _each_expert(_each_expert(x.to(downs.dtype), counts, downs), counts, ups)
    return (out + update * adapter.scaling[name]).to(out.dtype)


def _each_expert(x: Tensor, counts: list[int], weights: Tensor) -> Tensor:
    parts = zip(x.split(counts), weights.unbind(), strict=True)
    return torch.cat([F.linear(part, weight) for part, weight in parts if len(part)])
