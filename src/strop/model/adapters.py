"""Loads and makes LoRA adapters, in PEFT's format."""

import json
import warnings
from collections.abc import Set
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers import Conv1D

from strop.errors import StropError
from strop.model.scores import MODULES
from strop.model.targets import expert_weights, find_lora_targets, matching
from strop.model.token_rows import token_rows
from strop.model.vocabulary import embedding_layers, grow_vocabulary, starting_rows
from strop.options import TrainOptions
from strop.runs.source import adapter_weights


def read_adapter_config(network: Any, name: str) -> Any:
    """It also makes room in the model for tokens that the adapter added."""
    from peft import PeftConfig

    path = adapter_weights(name)
    config = PeftConfig.from_pretrained(str(path.parent))
    if config.peft_type == "PREFIX_TUNING" and config.task_type == "CAUSAL_LM":
        return config
    if config.peft_type != "LORA" or getattr(config, "alora_invocation_tokens", None):
        raise StropError(f"The adapter {name} is not an ordinary LoRA adapter or prefix.")
    # A score head is loaded apart, onto the causal model.
    config.task_type = "CAUSAL_LM"
    config.modules_to_save = [m for m in config.modules_to_save or [] if m not in MODULES] or None
    layers = _embedding_names(network)
    whole = tuple(f".{layer}{part}.weight" for layer in layers for part in ("", ".base_layer"))
    with safe_open(path, "pt") as file:
        sizes = [file.get_slice(key).get_shape()[0] for key in file.keys() if key.endswith(whole)]  # noqa: SIM118
    grow_vocabulary(network, max([*sizes, *(t + 1 for t in trained_tokens(config))], default=0))
    return config


def trained_tokens(config: Any) -> set[int]:
    indices = getattr(config, "trainable_token_indices", None) or []
    return set().union(*indices.values()) if isinstance(indices, dict) else set(indices)


def load_adapter(network: Any, name: str, config: Any, trainable: bool) -> Any:
    from peft import PeftModel

    folder = adapter_weights(name).parent
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys")
        # A score head is loaded apart.
        warnings.filterwarnings("ignore", message=r".*keys: \['[\w.]+\.score\.weight'\] while")
        return PeftModel.from_pretrained(
            network, folder, config=config, is_trainable=trainable, torch_device="cpu"
        )


def lora_config(network: Any, options: TrainOptions) -> Any:
    from peft import LoraConfig

    modules = dict(network.named_modules())
    whole = matching(modules, options.additional_target, "additional_target")
    # PEFT has no DoRA for experts.
    targets = find_lora_targets(network, options.lora_target, with_experts=not options.use_dora)
    inside = tuple(f"{name}." for name in whole)
    layers, experts = ([t for t in part if not f"{t}.".startswith(inside)] for part in targets)
    ends = _embedding_names(network)
    is_tied = len(embedding_layers(network)) == 1 and not whole.isdisjoint(ends)
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_rank,
        lora_alpha=options.lora_alpha or 2 * options.lora_rank,
        target_modules=layers,
        target_parameters=experts,
        modules_to_save=sorted(whole | set(ends) if is_tied else whole) or None,
        ensure_weight_tying=is_tied,
        use_rslora=options.use_rslora,
        use_dora=options.use_dora,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in modules.values()),
    )


def widen_adapter(network: Any, name: str, config: Any, tokens: list[int], new: Set[int]) -> Any:
    """A saved adapter, which from now on trains the embedding rows of `tokens` too."""
    from peft import get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict

    if trained_tokens(config) or config.modules_to_save:
        raise StropError(f"The adapter {name} can't take more tokens. Use tuner_type full.")
    config.inference_mode = False
    adapter = build_adapter(network, config, tokens, new)
    state = get_peft_model_state_dict(adapter, save_embedding_layers=False)
    saved = load_peft_weights(str(adapter_weights(name).parent), device="cpu")
    if missing := [key for key in state if key not in saved and "token_adapter" not in key]:
        raise StropError(f"The adapter {name} lacks weights, such as {missing[0]}.")
    set_peft_model_state_dict(adapter, state | saved)
    return adapter


def build_adapter(network: Any, config: Any, tokens: list[int], new: Set[int]) -> Any:
    """It also trains the embedding rows of `tokens`, of which some may be `new`."""
    from peft import get_peft_model

    names = _embedding_names(network)[: len(embedding_layers(network))]
    by_row = [name for name in names if name not in (config.modules_to_save or ())]
    if tokens and by_row:
        config.trainable_token_indices = dict.fromkeys(by_row, tokens) if len(names) > 1 else tokens
    adapter = get_peft_model(network, config)
    for layer in map(network.get_submodule, names if tokens else ()):
        if trained := token_rows(layer):
            trained.rows.data = starting_rows(trained.base.weight.detach(), tokens, new)
        else:
            weight = layer.weight.detach()
            weight[tokens] = starting_rows(weight, tokens, new).to(weight.dtype)
    return adapter


def save_adapter(network: Any, adapter: Any, state: dict[str, Tensor], folder: Path) -> None:
    settle_targets(network, adapter)
    adapter.save_pretrained(folder, state_dict=state, save_embedding_layers=adapts_ends(network))


def adapter_tensors(network: Any, adapter: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Those that `save_adapter` would write."""
    from peft import get_peft_model_state_dict

    return get_peft_model_state_dict(adapter, state, save_embedding_layers=adapts_ends(network))


def as_json(config: Any) -> dict[str, Any]:
    return json.loads(json.dumps(config.to_dict() | {"inference_mode": True}, default=sorted))


def adapts_ends(network: Any) -> bool:
    """If so, PEFT saves the embeddings with the adapter."""
    ends = network.get_input_embeddings(), network.get_output_embeddings()
    return any(hasattr(layer, "base_layer") for layer in ends)


def settle_targets(network: Any, adapter: Any) -> None:
    if expert_weights(network):
        # PEFT shortens the names, and on loading would take `gate_proj` to mean the experts too.
        adapter.active_peft_config.target_modules = {
            name
            for name, layer in network.named_modules()
            if hasattr(layer, "lora_A") and not hasattr(layer, "parameter_name")
        }
    config = adapter.active_peft_config
    if isinstance(config.target_modules, set):  # its order differs between processes
        config.target_modules = sorted(config.target_modules)


def _embedding_names(network: Any) -> list[str]:
    names = {module: name for name, module in network.named_modules()}
    return [names[network.get_input_embeddings()], names[network.get_output_embeddings()]]
