"""Loads and makes LoRA adapters, in PEFT's format."""

import warnings
from collections.abc import Set
from typing import Any

import torch
from safetensors import safe_open
from transformers import Conv1D

from strop.errors import StropError
from strop.model.scores import MODULES
from strop.model.token_rows import token_rows
from strop.model.vocabulary import embedding_layers, grow_vocabulary, starting_rows
from strop.options import TrainOptions
from strop.runs.source import find_file

WEIGHTS = "adapter_model.safetensors"


def read_adapter_config(network: Any, name: str) -> Any:
    """It also makes room in the model for tokens that the adapter added."""
    from peft import PeftConfig

    if not (path := find_file(name, WEIGHTS)):
        raise StropError(f"The adapter {name} has no {WEIGHTS}.")
    config = PeftConfig.from_pretrained(name)
    if config.peft_type != "LORA" or getattr(config, "alora_invocation_tokens", None):
        raise StropError(f"The adapter {name} is not an ordinary LoRA adapter.")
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
    indices = config.trainable_token_indices or []
    return set().union(*indices.values()) if isinstance(indices, dict) else set(indices)


def load_adapter(network: Any, name: str, config: Any, trainable: bool) -> Any:
    from peft import PeftModel

    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys")
        return PeftModel.from_pretrained(
            network, name, config=config, is_trainable=trainable, torch_device="cpu"
        )


def new_adapter(network: Any, options: TrainOptions, tokens: list[int], new: Set[int]) -> Any:
    """It also trains the embedding rows of `tokens`, of which some may be `new`."""
    from peft import LoraConfig

    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_rank,
        lora_alpha=options.lora_alpha or 2 * options.lora_rank,
        target_modules="all-linear",
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in network.modules()),
    )
    with torch.random.fork_rng(devices=[]):  # PEFT draws from the global generator
        torch.default_generator.manual_seed(options.seed)
        return _build(network, config, tokens, new)


def widen_adapter(network: Any, name: str, config: Any, tokens: list[int], new: Set[int]) -> Any:
    """A saved adapter, which from now on trains the embedding rows of `tokens` too."""
    from peft import get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict

    if trained_tokens(config) or config.modules_to_save:
        raise StropError(f"The adapter {name} can't take more tokens. Use tuner_type full.")
    config.inference_mode = False
    with torch.random.fork_rng(devices=[]):
        adapter = _build(network, config, tokens, new)
    state = get_peft_model_state_dict(adapter, save_embedding_layers=False)
    saved = load_peft_weights(name, device="cpu")
    if missing := [key for key in state if key not in saved and "token_adapter" not in key]:
        raise StropError(f"The adapter {name} lacks weights, such as {missing[0]}.")
    set_peft_model_state_dict(adapter, state | saved)
    return adapter


def _build(network: Any, config: Any, tokens: list[int], new: Set[int]) -> Any:
    from peft import get_peft_model

    names = _embedding_names(network)[: len(embedding_layers(network))]
    if tokens:
        config.trainable_token_indices = dict.fromkeys(names, tokens) if len(names) > 1 else tokens
    adapter = get_peft_model(network, config)
    for layer in names:
        if trained := token_rows(network.get_submodule(layer)):
            trained.rows.data = starting_rows(trained.base.weight.detach(), tokens, new)
    return adapter


def _embedding_names(network: Any) -> list[str]:
    names = {module: name for name, module in network.named_modules()}
    return [names[network.get_input_embeddings()], names[network.get_output_embeddings()]]
