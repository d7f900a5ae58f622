"""Loads weights with Transformers, and adapters with PEFT."""

import warnings
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, Conv1D, GenerationConfig
from transformers.utils import logging

from strop.data.renderer import Renderer
from strop.errors import StropError
from strop.kernels import select_kernels
from strop.model.decoder import UnsupportedError
from strop.model.fused import is_llama_shaped
from strop.model.hardware import choose_device, fastest_dtype
from strop.model.model import Model
from strop.model.paths import choose_path
from strop.model.weights import TrainableWeights
from strop.options import EngineOptions, TrainOptions
from strop.runs.source import Source, find_file, loading


def load_model(source: Source, renderer: Renderer, options: EngineOptions) -> Model:
    """Frozen, unless `options` are those of a training run."""
    device = choose_device(options.device)
    if options.dtype != "auto":
        return _load(source, renderer, options, device, getattr(torch, options.dtype))
    if_fused, otherwise = fastest_dtype(device, fused=True), fastest_dtype(device, fused=False)
    if if_fused != otherwise and options.infer_backend != "transformers":
        with suppress(UnsupportedError):
            return _load(source, renderer, options, device, if_fused, fused_only=True)
    return _load(source, renderer, options, device, otherwise)


def _load(
    source: Source,
    renderer: Renderer,
    options: EngineOptions,
    device: torch.device,
    dtype: torch.dtype,
    fused_only: bool = False,
) -> Model:
    tuner = options.tuner_type if isinstance(options, TrainOptions) else None
    with loading(source.name):
        network = _load_network(source, torch.float32 if tuner == "full" else dtype)
        adapter = (
            _load_adapter(network, source.adapter, tuner == "lora") if source.adapter else None
        )
    if fused_only and not is_llama_shaped(network):
        raise UnsupportedError
    if tuner == "full":
        network, adapter = adapter.merge_and_unload() if adapter else network, None
        network.requires_grad_(True)
    elif isinstance(options, TrainOptions) and not adapter:
        adapter = _new_adapter(network, options)
    network.to(device).eval()  # the model's own dropout stays off
    originals = _cast_down(network, dtype) if tuner == "full" else {}
    weights = TrainableWeights(network, originals)
    decoder, head = choose_path(network, select_kernels(device, dtype), weights.version, fused_only)
    return Model(network, adapter, weights, renderer, decoder, head)


def _load_network(source: Source, dtype: torch.dtype) -> Any:
    logging.disable_progress_bar()
    network, report = AutoModelForCausalLM.from_pretrained(
        source.base,
        dtype=dtype,
        use_safetensors=True,
        trust_remote_code=source.trust_remote_code,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise StropError(
            f"{source.base} lacks {len(missing)} of its weights, such as {missing[0]}."
        )
    # Only the caller's options shape sampling. The renderer keeps the model's settings for saving.
    network.generation_config = GenerationConfig()
    return network.requires_grad_(False)


def _load_adapter(network: Any, name: str, trainable: bool) -> Any:
    from peft import PeftConfig, PeftModel

    if not find_file(name, "adapter_model.safetensors"):
        raise StropError(f"The adapter {name} has no adapter_model.safetensors.")
    config = PeftConfig.from_pretrained(name)
    if config.peft_type != "LORA" or getattr(config, "alora_invocation_tokens", None):
        raise StropError(f"The adapter {name} is not an ordinary LoRA adapter.")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys")
        return PeftModel.from_pretrained(network, name, is_trainable=trainable, torch_device="cpu")


def _new_adapter(network: Any, options: TrainOptions) -> Any:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_rank,
        lora_alpha=options.lora_alpha or 2 * options.lora_rank,
        target_modules="all-linear",
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in network.modules()),
    )
    # PEFT draws from the global generator.
    with torch.random.fork_rng(devices=[]), loading(options.model):
        torch.default_generator.manual_seed(options.seed)
        return get_peft_model(network, config)


def _cast_down(network: nn.Module, dtype: torch.dtype) -> dict[str, Tensor]:
    """Casts the parameters, but not buffers such as RoPE's. Returns their fp32 values."""
    originals = {}
    for name, parameter in network.named_parameters():
        if parameter.dtype != dtype:
            originals[name] = parameter.detach()
            parameter.data = parameter.data.to(dtype)
    return originals
