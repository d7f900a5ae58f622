"""Chooses the weights that `tuner_type freeze` trains."""

from typing import Any

from torch import nn

from strop.errors import StropError
from strop.model.targets import language_model, matching
from strop.options import TrainOptions


def unfreeze_chosen(network: Any, options: TrainOptions) -> None:
    prefix, layers = _layers(network)
    count, parts = options.freeze_trainable_layers, options.freeze_trainable_modules
    chosen = list(layers)[-count:] if count > 0 else list(layers)[:-count]
    inner = {name for layer in layers for name, _ in layer.named_modules()}
    names = matching(inner, [part for part in parts if part != "all"], "freeze_trainable_modules")
    for layer in chosen:
        for name, module in layer.named_modules():
            if name in names or "all" in parts:
                module.requires_grad_(True)
    outer = [
        name
        for name, module in network.named_modules()
        if not name.startswith(f"{prefix}.") and list(module.parameters(recurse=False))
    ]
    for name in matching(outer, options.freeze_extra_modules, "freeze_extra_modules"):
        network.get_submodule(name).requires_grad_(True)
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise StropError("freeze_trainable_layers and the freeze modules leave nothing to train.")


def _layers(network: Any) -> tuple[str, nn.ModuleList]:
    count = getattr(network.config.get_text_config(), "num_hidden_layers", None)
    text = set(language_model(network).modules())
    for name, module in network.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == count and module in text:
            return name, module
    raise StropError("Strop can't find this model's layers, which tuner_type freeze needs.")
