"""A Llama-shaped model's settings and weights, as llama.cpp names and orders them."""

from typing import Any

import torch
from gguf import MODEL_ARCH, GGUFWriter, RopeScalingType, get_tensor_name_map
from torch import Tensor

from strop.console import say
from strop.errors import StropError

_FAMILIES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
# For each kind of RoPE, the settings that llama.cpp can follow.
_ROPES = {
    "default": set(),
    "linear": {"factor"},
    "yarn": {"factor", "original_max_position_embeddings"},
    "llama3": {"factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"},
}


class Architecture:
    def __init__(self, config: Any) -> None:
        if config.model_type not in _FAMILIES:
            raise StropError(
                f"GGUF export can't write the model type {config.model_type}, only "
                f"{', '.join(_FAMILIES)}. Use format hf, and llama.cpp's own converter on that."
            )
        self.config, self.name = config, _FAMILIES[config.model_type]
        self.rope = {name: v for name, v in config.rope_parameters.items() if v is not None}
        heads = config.num_attention_heads
        self.head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        if unusual := self._unusual():
            raise StropError(f"GGUF export can't write a {config.model_type} model with {unusual}.")
        self.context = config.max_position_embeddings
        slides = "sliding_attention" in getattr(config, "layer_types", ["sliding_attention"])
        window = slides and getattr(config, "sliding_window", None)
        if window and window < self.context:
            say(f"llama.cpp has no sliding window for this model: its context is cut to {window}.")
            self.context = window

    def describe(self, writer: GGUFWriter, network: Any) -> None:
        config = self.config
        writer.add_vocab_size(len(network.get_input_embeddings().weight))
        writer.add_context_length(self.context)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(self.head_size)
        writer.add_rope_freq_base(self.rope["rope_theta"])
        if self.rope["rope_type"] in ("linear", "yarn"):
            writer.add_rope_scaling_type(RopeScalingType(self.rope["rope_type"]))
            writer.add_rope_scaling_factor(self.rope["factor"])
        if self.rope["rope_type"] == "yarn":
            writer.add_rope_scaling_orig_ctx_len(self.rope["original_max_position_embeddings"])

    def weights(self, network: Any) -> dict[str, Tensor]:
        """Tied output weights are not listed, and llama.cpp then reads the embeddings."""
        names = get_tensor_name_map(MODEL_ARCH[self.name.upper()], self.config.num_hidden_layers)
        return {
            names.get_name(name, try_suffixes=(".weight", ".bias")): weight
            for name, weight in network.named_parameters()
            if not name.startswith("score.")
        }

    def constants(self, network: Any) -> dict[str, Tensor]:
        """Llama 3's scaling is stored as a divisor for each frequency."""
        if self.rope["rope_type"] != "llama3":
            return {}
        plain = self.rope["rope_theta"] ** -(torch.arange(0, self.head_size, 2) / self.head_size)
        return {"rope_freqs.weight": plain / network.base_model.rotary_emb.inv_freq}

    def reorder(self, name: str, weight: Tensor, back: bool = False) -> Tensor:
        """llama.cpp's Llama rotates neighbours, where Transformers pairs a head's two halves."""
        if self.name != "llama" or not any(part in name for part in (".attn_q.", ".attn_k.")):
            return weight
        pairs = (self.head_size // 2, 2) if back else (2, self.head_size // 2)
        return weight.unflatten(0, (-1, *pairs)).transpose(1, 2).flatten(0, 2)

    def _unusual(self) -> str | None:
        config, kind = self.config, self.rope["rope_type"]
        if kind not in _ROPES or (kind == "llama3" and self.name != "llama"):
            return f"rope_type {kind}"
        rope = {"partial_rotary_factor": 1} | self.rope
        known = {"rope_type", "type", "rope_theta", *_ROPES[kind]}
        if rope.pop("partial_rotary_factor") != 1:
            return "partial_rotary_factor"
        if others := sorted(rope.keys() - known):
            return f"the RoPE setting {others[0]}"
        if config.hidden_act != "silu":
            return f"hidden_act {config.hidden_act}"
        if self.name == "qwen3" and config.attention_bias:
            return "attention_bias"
        is_narrow = self.head_size * config.num_attention_heads != config.hidden_size
        return f"head_dim {self.head_size}" if self.name == "qwen2" and is_narrow else None
