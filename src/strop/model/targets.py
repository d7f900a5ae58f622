"""Finds the layers that a LoRA adapter goes on, from the model's structure."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn
from transformers import Conv1D

from strop.errors import StropError

ALL = {"all", "all-linear"}


class LoraTargets(NamedTuple):
    modules: list[str]
    parameters: list[str]  # MoE experts, which are 3-D


def find_lora_targets(network: Any, wanted: list[str], with_experts: bool) -> LoraTargets:
    modules = dict(network.named_modules())
    text = set(language_model(network).modules())
    linear = [n for n, m in modules.items() if isinstance(m, nn.Linear | Conv1D) and m in text]
    experts = expert_weights(network)
    ends = network.get_input_embeddings(), network.get_output_embeddings()
    layers = linear + [name for name, module in modules.items() if module in ends]
    names = [name for name in wanted if name not in ALL]
    chosen = matching(layers + (experts if with_experts else []), names, "lora_target")
    if not ALL.isdisjoint(wanted):
        unfit = _routers(modules, experts) | _state_space_layers(modules)
        chosen |= set(linear) - unfit
        chosen |= set(experts if with_experts else ())
    if not chosen:
        raise StropError("lora_target names no layer.")
    return LoraTargets(sorted(chosen - set(experts)), sorted(chosen & set(experts)))


def language_model(network: Any) -> nn.Module:
    """The model without its output layer, and without any vision or audio parts."""
    return getattr(network.base_model, "language_model", network.base_model)


def matching(names: Iterable[str], endings: list[str], option: str) -> set[str]:
    """The names that have one of the endings. Each ending must fit some name."""
    names, found = list(names), set()
    for ending in endings:
        if not (fitting := {name for name in names if f".{name}".endswith(f".{ending}")}):
            known = sorted({name.rpartition(".")[2] for name in names})
            choices = ", ".join(name for name in known if name and not name.isdecimal())
            raise StropError(f"{option} can't be '{ending}' in this model. It has: {choices}.")
        found |= fitting
    return found


def expert_weights(network: Any) -> list[str]:
    """Stacks of one matrix per expert. A convolution's weight is 3-D too, but is not one."""
    return [
        f"{name}.{own}"
        for name, module in network.named_modules()
        if hasattr(module, "num_experts")
        for own, parameter in module.named_parameters(recurse=False)
        if parameter.dim() == 3 and len(parameter) == module.num_experts
    ]


def _routers(modules: dict[str, Any], experts: list[str]) -> set[str]:
    """Linear layers beside the experts that give a number per expert, or gate the shared one."""
    counts = {name: modules[name].num_experts for name in map(_parent, experts)}
    for name, module in modules.items():
        if name.endswith(".experts") and isinstance(module, nn.ModuleList | nn.ModuleDict):
            counts[name] = len(module)
    return {
        name
        for holder, count in counts.items()
        for name, module in modules[_parent(holder)].named_modules(prefix=_parent(holder))
        if isinstance(module, nn.Linear) and module.out_features in (1, count)
    }


def _state_space_layers(modules: dict[str, Any]) -> set[str]:
    """Mamba's kernels read these layers' weights directly, and so would skip an adapter."""
    mixers = [name for name, m in modules.items() if hasattr(m, "A_log") and hasattr(m, "D")]
    return {f"{mixer}.{part}" for mixer in mixers for part in ("x_proj", "dt_proj", "out_proj")}


def _parent(name: str) -> str:
    return name.rpartition(".")[0]
