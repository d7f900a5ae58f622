"""Loads a model for a job: its weights, its adapter, and the path that runs it."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.utils import logging

from strop.data.dataset import AddedTokens
from strop.data.renderer import Renderer
from strop.errors import StropError
from strop.kernels import select_kernels
from strop.model.decoder import UnsupportedError
from strop.model.experts import keep_experts_unmerged
from strop.model.fused import is_llama_shaped
from strop.model.hardware import choose_device, fastest_dtype
from strop.model.model import Model
from strop.model.noise import add_dropout, add_neftune
from strop.model.paths import choose_path
from strop.model.precision import cast_down, upcast_norms
from strop.model.prefix import load_prefix, new_prefix
from strop.model.projection import WeightVersion
from strop.model.quantization import quantized_loading, settle_quantized
from strop.model.scores import Scoring, attach_head
from strop.model.sharing import share_weights
from strop.model.token_rows import embed_rows_directly
from strop.model.tuning import set_up_tuning
from strop.model.vocabulary import unlearnt_rows
from strop.model.weights import TrainableWeights
from strop.options import EngineOptions, TrainOptions
from strop.options.tuning import QuantizationOptions
from strop.runs.source import Source, loading


def load_model(
    source: Source,
    renderer: Renderer,
    options: EngineOptions,
    added: AddedTokens | None = None,
    scoring: Scoring | None = None,
    lender: Model | None = None,
) -> Model:
    """Frozen, unless `options` are those of a training run, whose rows hold the `added` tokens.

    Weights that equal those of a frozen `lender` take no memory of their own.
    """
    device = choose_device(options.device)
    load = partial(
        _load, source, renderer, options, added or AddedTokens(), scoring, lender, device
    )
    if options.dtype != "auto":
        return load(getattr(torch, options.dtype))
    if_fused, otherwise = fastest_dtype(device, fused=True), fastest_dtype(device, fused=False)
    if if_fused != otherwise and options.infer_backend != "transformers" and not _bits(options):
        with suppress(UnsupportedError):
            return load(if_fused, fused_only=True)
    return load(otherwise)


def _load(
    source: Source,
    renderer: Renderer,
    options: EngineOptions,
    added: AddedTokens,
    scoring: Scoring | None,
    lender: Model | None,
    device: torch.device,
    dtype: torch.dtype,
    fused_only: bool = False,
) -> Model:
    training = options if isinstance(options, TrainOptions) else None
    trains_base = training is not None and training.tuner_type in ("full", "freeze")
    stored = torch.float32 if trains_base else dtype
    with loading(source.name):
        network = load_network(source, stored, scoring, _bits(options), device)
    if fused_only and not is_llama_shaped(network):
        raise UnsupportedError
    with loading(source.name), torch.random.fork_rng(devices=[]):
        # PEFT draws from the global generator.
        torch.default_generator.manual_seed(training.seed if training else 0)
        tuning = set_up_tuning(network, source, renderer, options, added)
    if fused_only and not is_llama_shaped(network):  # the adapter may have changed that
        raise UnsupportedError
    originals = cast_down(network, dtype, device) if trains_base else {}
    if lender:
        share_weights(network, lender)
    network.to(device).eval()  # the model's own dropout stays off
    keep_experts_unmerged(network)
    if training:
        _add_noise(network, training)
        if training.upcast_layernorm:
            upcast_norms(network, dtype, originals)
    version, kernels = WeightVersion(), select_kernels(device, dtype)
    decoder, head = choose_path(network, kernels, version, fused_only)
    embed_rows_directly(network.get_input_embeddings())
    if tuning.prefix_length:
        if scoring and scoring.kind == "score":
            raise StropError("A prefix can't be saved with a score head. Use tuner_type lora.")
        prefix = new_prefix(tuning.prefix_length, decoder, kernels, renderer, device)
        network.learned_prefix = prefix.requires_grad_(training is not None)
        if source.adapter:
            with loading(source.name):
                load_prefix(prefix, source.adapter)
    if scoring:
        if getattr(decoder, "with_head", False):
            raise StropError("Strop can't reach this model's hidden states, which a head reads.")
        with loading(source.name):
            attach_head(network, source, scoring)
    weights = TrainableWeights(network, originals, version)
    weights.unlearnt = unlearnt_rows(network, weights, tuning.tokens)
    return Model(
        network, tuning.adapter, weights, renderer, decoder, head, scoring, tuning.inherited
    )


def _bits(options: EngineOptions) -> int | None:
    return options.quantization_bit if isinstance(options, QuantizationOptions) else None


def _add_noise(network: Any, options: TrainOptions) -> None:
    if options.lora_dropout and options.applies("lora_dropout"):
        add_dropout(network, options.lora_dropout)
    if options.neftune_noise_alpha and options.applies("neftune_noise_alpha"):
        add_neftune(network, options.neftune_noise_alpha)


def load_network(
    source: Source,
    dtype: torch.dtype,
    scoring: Scoring | None,
    bits: int | None,
    device: torch.device,
) -> Any:
    logging.disable_progress_bar()
    network, report = AutoModelForCausalLM.from_pretrained(
        source.base,
        dtype=dtype,
        use_safetensors=True,
        trust_remote_code=source.trust_remote_code,
        output_loading_info=True,
        **(quantized_loading(bits, dtype, device) if bits else {}),
    )
    if bits:
        settle_quantized(network)
    unread = {"lm_head.weight"} if scoring and scoring.kind == "score" else set()
    if missing := sorted(set(report["missing_keys"]) - unread):
        raise StropError(
            f"{source.base} lacks {len(missing)} of its weights, such as {missing[0]}."
        )
    # Only the caller's options shape sampling. The renderer keeps the model's settings for saving.
    network.generation_config = GenerationConfig()
    return network.requires_grad_(False)
