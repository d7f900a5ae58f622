"""A new LoRA adapter above a frozen one. To PEFT they are one adapter, with their ranks joined."""

from collections import Counter
from collections.abc import Iterator, Set
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from strop.errors import StropError
from strop.model.adapters import build_adapter, load_adapter, lora_config, trained_tokens
from strop.options import TrainOptions

NAME = "default"  # PEFT's, for the one adapter


class JoinedFactor(nn.Module):
    """Stands in for A or B. Both parts have the ranks on axis 1, and only `new` is trained."""

    def __init__(self, old: Tensor, new: Tensor, shape: torch.Size) -> None:
        super().__init__()
        self.old, self.new = nn.Buffer(old, persistent=False), nn.Parameter(new.clone())
        self.out_features, self.in_features = shape

    @property
    def weight(self) -> Tensor:
        return torch.cat([self.old, self.new], 1).view(self.out_features, self.in_features)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight)


def join_factors(adapter: nn.Module, state: dict[str, Tensor]) -> None:
    """Turns a state dict into that of an ordinary adapter."""
    for name, module in adapter.named_modules():
        if isinstance(module, JoinedFactor):
            del state[f"{name}.new"]
            state[f"{name}.weight"] = module.weight.detach()


def stack_adapter(
    network: Any, name: str, below: Any, options: TrainOptions, tokens: list[int], new: Set[int]
) -> Any:
    """`below` is the config of the saved adapter `name`."""
    from peft import get_peft_model_state_dict, set_peft_model_state_dict

    if options.use_dora or below.use_dora or below.lora_bias or below.bias != "none":
        raise StropError("create_new_adapter can't join adapters that have DoRA or biases.")
    if tokens and (trained_tokens(below) or below.modules_to_save):
        raise StropError(f"The adapter {name} can't take more tokens. Use tuner_type full.")
    config = lora_config(network, options)
    fresh, whole = {*config.target_modules, *config.target_parameters}, config.modules_to_save
    loaded = load_adapter(network, name, below, trainable=False)
    old = {target: _scaled_factors(layer) for target, layer in _layers(network)}
    saved = get_peft_model_state_dict(loaded, save_embedding_layers=False)
    others = {key: value for key, value in saved.items() if ".lora_" not in key}
    loaded.unload()
    vars(network).pop("peft_config", None)

    ranks = Counter(dict.fromkeys(fresh, config.r))
    ranks.update({target: down.shape[1] for target, (down, _) in old.items()})
    scale = _join_configs(network, config, below, ranks)
    adapter = build_adapter(network, config, tokens or sorted(trained_tokens(below)), new)
    state = get_peft_model_state_dict(adapter, save_embedding_layers=False)
    set_peft_model_state_dict(adapter, state | others)
    for key, parameter in network.named_parameters():
        is_own = any(f".{key}".count(f".{module}.modules_to_save.") for module in whole or ())
        if "lora_" not in key and not is_own and not (tokens and "token_adapter" in key):
            parameter.requires_grad_(False)
    for target, layer in _layers(network):
        if target in old:
            _put_below(layer, old[target][0], old[target][1] / scale)
    return adapter


def _layers(network: Any) -> Iterator[tuple[str, Any]]:
    """Each LoRA layer, under the name of the module or the experts' weight that it adapts."""
    for name, layer in list(network.named_modules()):
        if hasattr(layer, "lora_A"):
            if NAME not in layer.lora_A:
                raise StropError("create_new_adapter can't join adapters on embedding layers.")
            parts = name.replace(".base_layer", ""), getattr(layer, "parameter_name", None)
            yield ".".join(filter(None, parts)), layer


def _factors(layer: Any) -> tuple[Tensor, Tensor]:
    """A as [experts, rank, inputs] and B as [outputs, rank, experts]. A plain layer is 1 expert."""
    count = getattr(layer, "num_experts", 1)
    down, up = layer.lora_A[NAME].weight.detach(), layer.lora_B[NAME].weight.detach()
    return down.unflatten(0, (count, -1)), up.unflatten(1, (-1, count))


def _scaled_factors(layer: Any) -> tuple[Tensor, Tensor]:
    down, up = _factors(layer)
    return down, up * layer.scaling[NAME]


def _join_configs(network: Any, config: Any, below: Any, ranks: Counter[str]) -> float:
    """Every layer keeps the new adapter's scale, which is returned."""
    scale = config.lora_alpha / (config.r**0.5 if config.use_rslora else config.r)
    modules = {name for name, _ in network.named_modules()}
    config.target_modules = {target for target in ranks if target in modules}
    config.target_parameters = sorted(set(ranks) - modules)
    config.r = Counter(sorted(ranks.values())).most_common(1)[0][0]
    config.rank_pattern = {target: r for target, r in sorted(ranks.items()) if r != config.r}
    config.alpha_pattern = {target: scale * r for target, r in config.rank_pattern.items()}
    config.lora_alpha, config.use_rslora = scale * config.r, False
    whole = {*(config.modules_to_save or ()), *(below.modules_to_save or ())}
    config.modules_to_save = sorted(whole) or None
    if below.modules_to_save:
        config.ensure_weight_tying = below.ensure_weight_tying
    return scale


def _put_below(layer: Any, *old: Tensor) -> None:
    for holder, below, joined in zip(
        (layer.lora_A, layer.lora_B), old, _factors(layer), strict=True
    ):
        above, weight = joined[:, below.shape[1] :], holder[NAME].weight
        if above.numel():
            holder[NAME] = JoinedFactor(below.to(joined), above, weight.shape)
        else:  # the new adapter does not target this layer
            weight.requires_grad_(False).copy_(below.reshape(weight.shape))
