"""Loads a model for a job: its weights, its adapter, and the path that runs it."""

import copy
import gc
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.utils import logging

from strop.data.dataset import AddedTokens
from strop.data.renderer import Renderer
from strop.errors import StropError
from strop.garbage import collector_paused
from strop.kernels import Kernels, select_kernels
from strop.kernels.layouts import Attention
from strop.kernels.trials import Sizes, tried
from strop.model.attention import window_of
from strop.model.decoder import Decoder, UnsupportedError
from strop.model.experts import keep_experts_unmerged
from strop.model.fused import is_llama_shaped
from strop.model.hardware import choose_device, fastest_dtype
from strop.model.head import Head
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
from strop.model.tuning import Tuning, set_up_tuning
from strop.model.vocabulary import unlearnt_rows
from strop.model.weights import TrainableWeights
from strop.options import EngineOptions, TrainOptions
from strop.options.tuning import QuantizationOptions
from strop.ranks import ALONE, Ranks
from strop.runs.source import Source, loading


@collector_paused()
def load_model(
    source: Source,
    renderer: Renderer,
    options: EngineOptions,
    added: AddedTokens | None = None,
    scoring: Scoring | None = None,
    lender: Model | None = None,
    ranks: Ranks = ALONE,
) -> Model:
    """Frozen, unless `options` are those of a training run, whose rows hold the `added` tokens.

    Weights that equal those of a frozen `lender` take no memory of their own.
    """
    device = choose_device(options.device)
    load = _Loading(
        source, renderer, options, added or AddedTokens(), scoring, lender, ranks, device
    )
    if options.dtype != "auto":
        return load(getattr(torch, options.dtype))
    if_fused, otherwise = fastest_dtype(device, fused=True), fastest_dtype(device, fused=False)
    if if_fused != otherwise and options.infer_backend != "transformers" and not _bits(options):
        with suppress(UnsupportedError):
            return load(if_fused, fused_only=True)
        gc.collect(0)  # the first try's weights
    return load(otherwise)


class _Network(NamedTuple):
    network: Any
    tuning: Tuning
    originals: dict[str, Tensor]
    unlearnt: dict[str, tuple[list[int], float]]
    shards: Any | None


@dataclass
class _Loading:
    source: Source
    renderer: Renderer
    options: EngineOptions
    added: AddedTokens
    scoring: Scoring | None
    lender: Model | None
    ranks: Ranks
    device: torch.device

    def __post_init__(self) -> None:
        self.training = self.options if isinstance(self.options, TrainOptions) else None

    def __call__(self, dtype: torch.dtype, fused_only: bool = False) -> Model:
        if self.training and self.training.fsdp and self.ranks.size > 1:
            from strop.model.sharding import make_mesh

            # A rank keeps only its shard, so a host never holds more than one whole copy.
            load = partial(self._network, dtype, fused_only, make_mesh(self.ranks, self.device))
            network, tuning, originals, unlearnt, shards = self.ranks.in_turns(load)
        else:
            network, tuning, originals, unlearnt, shards = self._network(dtype, fused_only, None)
        version, kernels = WeightVersion(), select_kernels(self.device, dtype)
        if kernels.name == "cuda":
            with torch.set_grad_enabled(self.training is not None):
                kernels = tried(kernels, _sizes(network), self.device, dtype)
        complete = partial(self._complete, network, tuning, kernels, version, fused_only)
        with torch.no_grad():
            decoder, head = shards(complete) if shards else complete()
        if shards:
            shards.release()
        weights = TrainableWeights(network, originals, version, self.ranks)
        for name, (rows, size) in unlearnt.items():
            weights.mark_unlearnt(name, rows, size)
        parts = network, tuning.adapter, weights, self.renderer, decoder, head, dtype
        return Model(*parts, self.scoring, tuning.inherited, shards)

    def _network(self, dtype: torch.dtype, fused_only: bool, mesh: Any | None) -> _Network:
        source, training, device = self.source, self.training, self.device
        trains_base = training is not None and training.tuner_type in ("full", "freeze")
        stored = torch.float32 if trains_base else dtype
        with loading(source.name):
            network = load_network(source, stored, self.scoring, _bits(self.options), device)
        if fused_only and not is_llama_shaped(network):
            raise UnsupportedError
        with loading(source.name), torch.random.fork_rng(devices=[]):
            # PEFT draws from the global generator.
            torch.default_generator.manual_seed(training.seed if training else 0)
            tuning = set_up_tuning(network, source, self.renderer, self.options, self.added)
        if fused_only and not is_llama_shaped(network):  # the adapter may have changed that
            raise UnsupportedError
        if mesh:
            from strop.model.sharding import Shards, to_be_sharded
        sharded = to_be_sharded(network) if mesh else set()
        originals = cast_down(network, dtype, device, sharded) if trains_base else {}
        if self.lender:
            share_weights(network, self.lender)
        (network if mesh else network.to(device)).eval()  # the model's own dropout stays off
        keep_experts_unmerged(network)
        if training:
            _add_noise(network, training)
            if training.upcast_layernorm:
                upcast_norms(network, dtype, originals)
        unlearnt = unlearnt_rows(network, tuning.tokens)
        shards = Shards(network, mesh, dtype, device) if mesh else None
        return _Network(network, tuning, originals, unlearnt, shards)

    def _complete(
        self,
        network: Any,
        tuning: Tuning,
        kernels: Kernels,
        version: WeightVersion,
        fused_only: bool,
    ) -> tuple[Decoder, Head]:
        """The steps that run the network."""
        source, scoring = self.source, self.scoring
        decoder, head = choose_path(network, kernels, version, fused_only)
        embed_rows_directly(network.get_input_embeddings())
        if tuning.prefix_length:
            if scoring and scoring.kind == "score":
                raise StropError("A prefix can't be saved with a score head. Use tuner_type lora.")
            prefix = new_prefix(tuning.prefix_length, decoder, kernels, self.renderer, self.device)
            network.learned_prefix = prefix.requires_grad_(self.training is not None)
            if source.adapter:
                with loading(source.name):
                    load_prefix(prefix, source.adapter)
        if scoring:
            if getattr(decoder, "with_head", False):
                raise StropError(
                    "Strop can't reach this model's hidden states, which a head reads."
                )
            with loading(source.name):
                attach_head(network, source, scoring)
        return decoder, head


def _sizes(network: Any) -> Sizes:
    config = network.config.get_text_config()
    width, heads = config.hidden_size, getattr(config, "num_attention_heads", 1)
    size = getattr(config, "head_dim", None) or width // heads
    softcap = getattr(config, "attn_logit_softcapping", None) or 0.0
    how = Attention(size**-0.5, window_of(config, 0), softcap)
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return Sizes(width, heads, kv_heads, size, config.vocab_size, how)


def _bits(options: EngineOptions) -> int | None:
    return options.quantization_bit if isinstance(options, QuantizationOptions) else None


def _add_noise(network: Any, options: TrainOptions) -> None:
    if options.lora_dropout and options.applies("lora_dropout"):
        add_dropout(network, options.lora_dropout)
    if options.neftune_noise_alpha and options.applies("neftune_noise_alpha"):
        add_neftune(network, options.neftune_noise_alpha)


def outline_of(config: Any, trust_remote_code: bool) -> Any:
    """The network without its weights."""
    with torch.device("meta"):
        config = copy.deepcopy(config)
        return AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)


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
