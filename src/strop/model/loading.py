"""Loads a model for a job: its weights, its adapter, and the path that runs it."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.utils import logging

from strop.console import say
from strop.data.dataset import AddedTokens
from strop.data.renderer import Renderer
from strop.errors import StropError
from strop.kernels import select_kernels
from strop.model.adapters import (
    load_adapter,
    new_adapter,
    read_adapter_config,
    trained_tokens,
    widen_adapter,
)
from strop.model.decoder import UnsupportedError
from strop.model.fused import is_llama_shaped
from strop.model.hardware import choose_device, fastest_dtype
from strop.model.model import Model
from strop.model.paths import choose_path
from strop.model.scores import Scoring, attach_head
from strop.model.token_rows import embed_rows_directly
from strop.model.vocabulary import embedding_layers, prepare_unlearnt, starting_rows, unlearnt_rows
from strop.model.weights import TrainableWeights
from strop.options import EngineOptions, TrainOptions
from strop.runs.source import Source, loading


def load_model(
    source: Source,
    renderer: Renderer,
    options: EngineOptions,
    added: AddedTokens | None = None,
    scoring: Scoring | None = None,
) -> Model:
    """Frozen, unless `options` are those of a training run, whose rows hold the `added` tokens."""
    device = choose_device(options.device)
    load = partial(_load, source, renderer, options, added or AddedTokens(), scoring, device)
    if options.dtype != "auto":
        return load(getattr(torch, options.dtype))
    if_fused, otherwise = fastest_dtype(device, fused=True), fastest_dtype(device, fused=False)
    if if_fused != otherwise and options.infer_backend != "transformers":
        with suppress(UnsupportedError):
            return load(if_fused, fused_only=True)
    return load(otherwise)


def _load(
    source: Source,
    renderer: Renderer,
    options: EngineOptions,
    added: AddedTokens,
    scoring: Scoring | None,
    device: torch.device,
    dtype: torch.dtype,
    fused_only: bool = False,
) -> Model:
    tuner = options.tuner_type if isinstance(options, TrainOptions) else None
    with loading(source.name):
        network = _load_network(source, torch.float32 if tuner == "full" else dtype, scoring)
    if fused_only and not is_llama_shaped(network):
        raise UnsupportedError
    with loading(source.name):
        adapter, tokens = _adapt(network, source, renderer, options, added)
    if tuner == "full":
        network, adapter = adapter.merge_and_unload() if adapter else network, None
        network.requires_grad_(True)
    network.to(device).eval()  # the model's own dropout stays off
    originals = _cast_down(network, dtype) if tuner == "full" else {}
    if scoring:
        with loading(source.name):
            attach_head(network, source, scoring)
    weights = TrainableWeights(network, originals)
    weights.unlearnt = unlearnt_rows(network, weights, tokens)
    if fused_only and not is_llama_shaped(network):  # the adapter may have changed that
        raise UnsupportedError
    decoder, head = choose_path(network, select_kernels(device, dtype), weights.version, fused_only)
    embed_rows_directly(network.get_input_embeddings())
    if scoring and getattr(decoder, "with_head", False):
        raise StropError("Strop can't reach this model's hidden states, which a score head reads.")
    return Model(network, adapter, weights, renderer, decoder, head, scoring)


def _load_network(source: Source, dtype: torch.dtype, scoring: Scoring | None) -> Any:
    logging.disable_progress_bar()
    network, report = AutoModelForCausalLM.from_pretrained(
        source.base,
        dtype=dtype,
        use_safetensors=True,
        trust_remote_code=source.trust_remote_code,
        output_loading_info=True,
    )
    unread = {"lm_head.weight"} if scoring and scoring.kind == "score" else set()
    if missing := sorted(set(report["missing_keys"]) - unread):
        raise StropError(
            f"{source.base} lacks {len(missing)} of its weights, such as {missing[0]}."
        )
    # Only the caller's options shape sampling. The renderer keeps the model's settings for saving.
    network.generation_config = GenerationConfig()
    return network.requires_grad_(False)


def _adapt(
    network: Any, source: Source, renderer: Renderer, options: EngineOptions, added: AddedTokens
) -> tuple[Any | None, list[int]]:
    """The adapter, if there is one, and the tokens that the model has yet to learn."""
    config = read_adapter_config(network, source.adapter) if source.adapter else None
    if not isinstance(options, TrainOptions):
        return source.adapter and load_adapter(network, source.adapter, config, False), []
    teaches, new = options.stage in ("pt", "sft") and not options.classifies, set(renderer.new_ids)
    tokens = prepare_unlearnt(network, renderer, added.read, added.written if teaches else set())
    if config and (config.modules_to_save or trained_tokens(config)) and not new:
        tokens = []  # it has its own embeddings
    if names := " ".join(renderer.tokenizer.convert_ids_to_tokens(tokens)):
        if not teaches:
            raise StropError(f"The model has no embeddings for {names}. Teach it with stage sft.")
        say(f"The model has not learnt these tokens, so their embeddings are trained: {names:.300}")
    if options.tuner_type == "full":
        for layer in embedding_layers(network) if tokens else ():
            layer.weight[tokens] = starting_rows(layer.weight, tokens, new)
        return source.adapter and load_adapter(network, source.adapter, config, False), tokens
    if not source.adapter:
        return new_adapter(network, options, tokens, new), tokens
    if tokens:
        return widen_adapter(network, source.adapter, config, tokens, new), tokens
    return load_adapter(network, source.adapter, config, True), []


def _cast_down(network: nn.Module, dtype: torch.dtype) -> dict[str, Tensor]:
    """Casts the parameters, but not buffers such as RoPE's. Returns their fp32 values."""
    originals = {}
    for name, parameter in network.named_parameters():
        if parameter.dtype != dtype:
            originals[name] = parameter.detach()
            parameter.data = parameter.data.to(dtype)
    return originals
