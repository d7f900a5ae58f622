"""Llama-shaped models, written once in terms of `kernels/`, for both training and decoding."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from strop.kernels import Kernels
from strop.kernels.layouts import Attention
from strop.model.attention import Attend, window_of
from strop.model.decoder import recompute_in_backward, require_plain_attention
from strop.model.projection import Projection, WeightVersion, is_plain_linear


def is_llama_shaped(network: Any) -> bool:
    """By structure alone. The check at load then finds any difference in behaviour."""
    body = network.base_model
    return (
        _parts(body) == {"embed_tokens", "layers", "norm"}
        and hasattr(body, "rotary_emb")
        and getattr(body.config, "hidden_act", None) == "silu"
        and _is_rms_norm(body.norm)
        and all(_is_llama_layer(layer) for layer in body.layers)
    )


def _is_llama_layer(layer: Any) -> bool:
    norms = {"input_layernorm", "post_attention_layernorm"}
    attention, mlp = {"q_proj", "k_proj", "v_proj", "o_proj"}, {"gate_proj", "up_proj", "down_proj"}
    if _parts(layer) != {"self_attn", "mlp", *norms} or _parts(layer.mlp) != mlp:
        return False
    head_norms = _parts(layer.self_attn) ^ attention
    return (
        head_norms in (set(), {"q_norm", "k_norm"})
        and all(_is_rms_norm(getattr(layer, name)) for name in norms)
        and all(_is_head_norm(layer.self_attn, name) for name in head_norms)
        and all(is_plain_linear(getattr(layer.self_attn, name)) for name in attention)
        and all(is_plain_linear(getattr(layer.mlp, name)) for name in mlp)
    )


def _is_head_norm(attention: Any, name: str) -> bool:
    norm = getattr(attention, name)
    return _is_rms_norm(norm) and norm.weight.shape == (attention.head_dim,)


def _is_rms_norm(module: nn.Module) -> bool:
    return hasattr(module, "variance_epsilon") and _parts(module) == {"weight"}


def _parts(module: nn.Module) -> set[str]:
    """The names under which a module holds parameters."""
    return {name.partition(".")[0] for name, _ in module.named_parameters()}


class FusedLayer(nn.Module):
    def __init__(self, layer: Any, index: int, kernels: Kernels, version: WeightVersion) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self.index, self.kernels = index, kernels
        self.gathered = getattr(layer, "gathered", None)  # see `Shards`
        project = partial(
            Projection, kernels=kernels, version=version, is_sharded=bool(self.gathered)
        )
        self.qkv = project([attention.q_proj, attention.k_proj, attention.v_proj])
        self.out = project([attention.o_proj])
        self.gate_up = project([mlp.gate_proj, mlp.up_proj])
        self.down = project([mlp.down_proj])
        self.norms = [_settings(layer.input_layernorm), _settings(layer.post_attention_layernorm)]
        head_norms = sorted(_parts(attention) & {"q_norm", "k_norm"}, reverse=True)
        self.head_norms = [_settings(getattr(attention, name)) for name in head_norms]
        self.scale, self.head_size = attention.scaling, attention.head_dim
        self.kv_heads = self.qkv.widths[1] // self.head_size

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        rotation: tuple[Tensor, Tensor],
        attend: Attend,
        how: Attention,
        rows: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """The layer's input is `x + residual`, and so is its output, for `rows` or for all."""
        kernels = self.kernels
        x, residual = _add_norm(kernels, x, residual, *self.norms[0])
        heads = self.qkv(x).view(len(x), -1, self.head_size)
        if self.head_norms:
            (q_weight, epsilon), (k_weight, _) = self.head_norms
            heads = kernels.normalize_heads(heads, q_weight, k_weight, epsilon, self.kv_heads)
        q, k, v = kernels.split_and_rotate(heads, *rotation, self.kv_heads)
        x = attend(self.index, q, k, v, how).flatten(1)
        if rows is not None:
            x, residual = x[rows], residual[rows]
        x, residual = _add_norm(kernels, self.out(x), residual, *self.norms[1])
        return self.down(self.gate_up(x), through=kernels.swiglu), residual


def _add_norm(
    kernels: Kernels, x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    normalized, total = kernels.add_rms_norm(x, residual, weight, epsilon)
    return normalized.to(x.dtype), total  # the weight may be wider, with upcast_layernorm


def _settings(norm: Any) -> tuple[Tensor, float]:
    return norm.weight, norm.variance_epsilon


class FusedDecoder:
    """Runs on the parameters of the Transformers model, which stays whole for saving."""

    name, uses_attend = "fused", True

    def __init__(self, network: Any, kernels: Kernels, version: WeightVersion) -> None:
        self.body, self.kernels = network.base_model, kernels
        require_plain_attention(self.body.config)
        layers = enumerate(self.body.layers)
        self.layers = [FusedLayer(layer, index, kernels, version) for index, layer in layers]

    def __call__(
        self, token_ids: Tensor, positions: Tensor, rows: Tensor, attend: Attend
    ) -> Tensor:
        x, residual = self.body.embed_tokens(token_ids), None
        angles = self.body.rotary_emb(x.new_empty(0, dtype=torch.float32), positions[None])
        cos, sin = (part[0].chunk(2, dim=-1)[0].contiguous() for part in angles)
        for layer in self.layers:
            how = Attention(layer.scale, window_of(self.body.config, layer.index))
            wanted = rows if layer is self.layers[-1] else None
            run = partial(layer.gathered, layer) if layer.gathered else layer
            x, residual = run(x, residual, (cos, sin), attend, how, wanted)
        return _add_norm(self.kernels, x, residual, *_settings(self.body.norm))[0]

    def checkpoint_activations(self) -> None:
        recompute_in_backward(self.layers)
