"""Every op in plain torch. These run on any device, and define what the tuned versions compute."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from strop.kernels.layouts import PAGE, Attention, LayerCache, PagedLayout, TreeLayout

QUERY_CHUNK = 512  # bounds the attention mask, and the keys gathered for it

Adapted = Callable[[Tensor], tuple[Tensor, Tensor]]


class Factor(NamedTuple):
    """One of an adapter's two matrices."""

    weight: Tensor
    pattern: Tensor | None = None  # where it can be non-zero; a tuned layout may skip the rest


class Matrix:
    """A weight [outputs, inputs], ready to multiply by. Calls are not differentiable."""

    def __init__(self, weight: Tensor) -> None:
        self.weight, self.dtype = weight, weight.dtype

    @property
    def finest_dtype(self) -> torch.dtype:
        """That its inputs and an adapter's factors may have. A result has its input's dtype."""
        return self.dtype

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight)

    def adapted(self, first: Factor, second: Factor) -> Adapted:
        """A function from x to `(self(x) + low @ second.T, low)`, with `low = x @ first.T`."""
        narrow, wide = first.weight.to(self.dtype), second.weight.to(self.dtype)

        def multiply(x: Tensor) -> tuple[Tensor, Tensor]:
            low = F.linear(x, narrow)
            return self(x).addmm_(low, wide.T), low

        return multiply


class Int8Matrix(Matrix):
    def __init__(self, weight: Tensor) -> None:
        (self.weight, self.scales), self.dtype = round_to_int8(weight), weight.dtype

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, (self.weight * self.scales[:, None]).to(x.dtype))


def round_to_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The integers, and each row's scale in fp32."""
    scales = (weight.abs().amax(1).float() / 127).clamp(min=1e-30)
    parts = zip(weight.split(1024), scales.split(1024), strict=True)
    return torch.cat([(w / s[:, None]).round().to(torch.int8) for w, s in parts]), scales


def transposed_product(narrow: Tensor, wide: Tensor, first: int, count: int) -> Tensor:
    """`narrow.T` times `count` columns of `wide`, in fp32: the gradient of an adapter's factor."""
    return (narrow.T.to(wide.dtype) @ wide[:, first : first + count]).float()


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The normalized sum of x and the residual, and the sum itself. Both are [tokens, width]."""
    total = x if residual is None else x + residual
    wide = total.float()
    normalized = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
    return weight * normalized.to(x.dtype), total


def normalize_heads(
    qkv: Tensor, q_weight: Tensor, k_weight: Tensor, epsilon: float, kv_heads: int,
    norm: Callable[..., tuple[Tensor, Tensor]] = add_rms_norm,
) -> Tensor:  # fmt: skip
    """Applies an RMS norm to each head of q and k in [tokens, all heads, size]."""
    *q_and_k, v = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    parts = [
        norm(part.flatten(0, 1), None, weight, epsilon)[0].to(qkv.dtype).view(part.shape)
        for part, weight in zip(q_and_k, (q_weight, k_weight), strict=True)
    ]
    return torch.cat([*parts, v], dim=1)


def split_and_rotate(
    qkv: Tensor, cos: Tensor, sin: Tensor, kv_heads: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Splits [tokens, all heads, size] into q, k and v, and applies RoPE to q and k.

    `cos` and `sin` are [tokens, size / 2], in fp32.
    """
    first, second = qkv[:, :-kv_heads].chunk(2, dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(qkv.dtype)
    return rotated[:, :-kv_heads], rotated[:, -kv_heads:], qkv[:, -kv_heads:]


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


def tree_attention(q: Tensor, k: Tensor, v: Tensor, layout: TreeLayout, how: Attention) -> Tensor:
    """Each token attends to its ancestors. Tensors are [tokens, heads, size].

    The queries are those of the last `len(q)` tokens.
    """
    first = len(k) - len(q)
    outputs = []
    for start in range(first, len(k), QUERY_CHUNK):
        keys, visible = layout.visible_keys(start, QUERY_CHUNK, how.window, q.device)
        queries = q[start - first : start - first + QUERY_CHUNK]
        outputs.append(_attend(queries[None], k[keys][None], v[keys][None], visible[None], how)[0])
    return torch.cat(outputs)


def paged_attention(
    q: Tensor, k: Tensor, v: Tensor, cache: LayerCache, layout: PagedLayout, how: Attention
) -> Tensor:
    """Writes k and v to the cache, then lets each token attend to its sequence so far."""
    slots = layout.sent("slots", q.device)
    all_keys = cache.keys.permute(1, 3, 0, 2)  # both as [pages, PAGE, heads, size]
    all_values = cache.values.permute(1, 2, 0, 3)[..., : v.shape[-1]]
    all_keys[slots // PAGE, slots % PAGE] = k
    all_values[slots // PAGE, slots % PAGE] = v
    out = q.new_empty(*q.shape[:2], v.shape[-1])
    for rows, pages, positions in layout.batches(q.device):
        keys, values = all_keys[pages].flatten(1, 2), all_values[pages].flatten(1, 2)
        distance = positions[:, :, None] - torch.arange(keys.shape[1], device=q.device)
        visible = (distance >= 0) & (distance < how.window)
        unwritten = (distance[:, -1] < 0)[:, :, None, None]  # may hold NaN, which survives a mask
        keys, values = keys.masked_fill(unwritten, 0), values.masked_fill(unwritten, 0)
        out[rows] = _attend(q[rows], keys, values, visible, how)
    return out


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, how: Attention) -> Tensor:
    """Tensors are [batch, tokens, heads, size], and `visible` is [batch, queries, keys]."""
    # Folding a KV head's queries into the length axis avoids copying its keys for each of them.
    group = q.shape[2] // k.shape[2]
    folded = q.unflatten(2, (-1, group)).permute(0, 2, 3, 1, 4).flatten(2, 3)
    k, v, visible = k.transpose(1, 2), v.transpose(1, 2), visible.repeat(1, group, 1)[:, None]
    if how.softcap:
        scores = torch.tanh(folded @ k.mT * (how.scale / how.softcap)) * how.softcap
        out = scores.float().masked_fill(~visible, -torch.inf).softmax(-1).to(v.dtype) @ v
    else:
        out = F.scaled_dot_product_attention(folded, k, v, visible, scale=how.scale)
    return out.unflatten(2, (group, -1)).permute(0, 3, 1, 2, 4).flatten(2, 3)


def target_logprobs(logits: Tensor, targets: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's log-prob of its target, and that log-prob's gradient with respect to the row.

    `logits` is [rows, vocabulary], and may be overwritten. The gradient has its dtype.
    """
    logprobs = (logits.float() / temperature[:, None]).log_softmax(-1)
    gradient = -logprobs.exp()
    gradient[torch.arange(len(targets), device=targets.device), targets] += 1
    gradient /= temperature[:, None]
    return logprobs.gather(1, targets[:, None])[:, 0], gradient.to(logits.dtype)


def sample(logits: Tensor, settings: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Draws a token per row by inverse CDF. Returns tokens, log-probs and how many were kept.

    `logits` is [rows, vocabulary] in fp32, and may be overwritten. A row of `settings` is
    (temperature, top_k, top_p, min_p, a uniform number). Tokens that tie at a cut are all kept.
    """
    temperature, top_k, top_p, min_p, uniform = settings.to(logits.device).T[:, :, None]
    greedy = temperature == 0
    scaled = (logits - logits.amax(-1, keepdim=True)) / temperature.masked_fill(greedy, 1)
    weights = scaled.exp()
    keep = weights >= min_p
    if bool(((top_k > 0) | (top_p < 1)).any()):
        ordered = weights.sort(-1, descending=True).values
        vocabulary = logits.shape[1]
        count = torch.where(top_k > 0, top_k.long().clamp(max=vocabulary), vocabulary)
        floor = ordered.gather(1, count - 1)
        mass = (ordered * (ordered >= floor)).cumsum(-1)
        nucleus = ordered.gather(1, torch.searchsorted(mass, top_p * mass[:, -1:]))
        keep &= weights >= torch.where(top_p < 1, nucleus, floor)
    keep |= greedy
    weights = weights * keep
    mass = weights.cumsum(-1)
    drawn = torch.searchsorted(mass, (1 - uniform) * mass[:, -1:]).clamp(max=mass.shape[1] - 1)
    tokens = torch.where(greedy, logits.argmax(-1, keepdim=True), drawn)
    logprobs = scaled.gather(1, tokens)[:, 0] - weights.sum(-1).log()
    return tokens[:, 0], logprobs, keep.sum(-1)
