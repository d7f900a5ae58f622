"""A replica's engine, and the adapter configs that it may be given."""

import re
from typing import Any

import torch

from strop.console import say
from strop.engine import BuiltinEngine, Engine, load_engine
from strop.engine.local import LocalEngine
from strop.errors import StropError
from strop.model.adapters import as_json
from strop.model.hardware import choose_device
from strop.options.rollout import RolloutServerOptions
from strop.runs.source import locate

# These say what an adapter computes. Others can make PEFT import a module or read a file.
_KEPT = """
    peft_type task_type inference_mode r lora_alpha lora_dropout bias lora_bias fan_in_fan_out
    target_modules target_parameters exclude_modules layers_to_transform layers_pattern
    rank_pattern alpha_pattern use_rslora use_dora modules_to_save ensure_weight_tying
    trainable_token_indices init_lora_weights num_virtual_tokens token_dim num_layers
    num_attention_heads num_transformer_submodules encoder_hidden_size
"""
_DROPPED = "base_model_name_or_path revision auto_mapping peft_version"


def replica_device(options: RolloutServerOptions, rank: int) -> torch.device:
    device = choose_device(options.device)
    if device.type != "cuda":
        return device
    first, count = device.index or 0, options.engine_processes
    if first + count > torch.cuda.device_count():
        raise StropError(
            f"data_parallel_size {count} needs as many GPUs from cuda:{first} on, "
            f"and there are {torch.cuda.device_count() - first}."
        )
    return torch.device("cuda", first + rank)


def load_base(options: RolloutServerOptions, device: torch.device) -> Engine:
    source = locate(options)
    if source.adapter:
        say(f"Loading only the base model of {source.adapter}. The trainer sends its adapter.")
    own: dict[str, Any] = {"model": source.base, "adapter": None}
    if device.type == "cuda" and options.infer_backend != "vllm":
        torch.cuda.set_device(device)
        own["device"] = str(device)
    engine = load_engine(options.model_copy(update=own))
    if isinstance(engine, LocalEngine) and (longest := options.max_model_len):
        if longest > (context := engine.renderer.context_length):
            raise StropError(f"max_model_len is above the model's context of {context} tokens.")
        engine.renderer.context_length = longest
    if isinstance(engine, BuiltinEngine):
        sharers = 1 if device.type == "cuda" else options.engine_processes
        engine.limit_memory(options.gpu_memory_utilization, sharers)
    return engine


def checked_config(config: dict[str, Any], base: str) -> dict[str, Any]:
    """An adapter's config from a request, without anything that points outside it."""
    from peft import LoraConfig, PrefixTuningConfig

    kinds = {"LORA": LoraConfig, "PREFIX_TUNING": PrefixTuningConfig}
    if not (kind := kinds.get(str(config.get("peft_type")))):
        raise StropError("The adapter's peft_type should be LORA or PREFIX_TUNING.")
    kept, usual = _KEPT.split(), as_json(kind())
    for name, value in config.items():
        if value and name not in (*kept, *_DROPPED.split()) and value != usual.get(name):
            raise StropError(f"The server takes no adapter that sets {name:.80}.")
    if not re.fullmatch(r"\w*", str(config.get("init_lora_weights"))):
        raise StropError("The adapter's init_lora_weights should be true, false or a method.")
    own = {name: value for name, value in config.items() if name in kept}
    return own | {"base_model_name_or_path": base}
