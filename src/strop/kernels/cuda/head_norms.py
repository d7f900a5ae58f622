"""The norms of q's and k's heads, as in Qwen3, in one pass over the joined q, k and v."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from strop.kernels.cuda.launching import blocks, launch
from strop.kernels.cuda.pointwise import NORM_STEPS, NORM_TILE, inverse_rms, through_norm
from strop.kernels.layouts import power_of_two


def normalize_heads(
    qkv: Tensor, q_weight: Tensor, k_weight: Tensor, epsilon: float, kv_heads: int
) -> Tensor:
    out: Tensor = _NormalizeHeads.apply(qkv.contiguous(), q_weight, k_weight, epsilon, kv_heads)
    return out


class _NormalizeHeads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, q_weight: Tensor, k_weight: Tensor, epsilon: float, kv_heads: int
    ) -> Tensor:
        ctx.save_for_backward(qkv, q_weight, k_weight)
        ctx.settings = epsilon, kv_heads
        return _run(None, False, qkv, q_weight, k_weight, epsilon, kv_heads)[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        trains, saved = any(ctx.needs_input_grad[1:3]), ctx.saved_tensors
        d_qkv, shares = _run(gradients[0].contiguous(), trains, *saved, *ctx.settings)
        d_weights = (None, None) if shares is None else shares.sum(0).to(saved[1].dtype)
        return d_qkv, *d_weights, None, None


def _run(
    d_out: Tensor | None, trains: bool, qkv: Tensor, q_weight: Tensor, k_weight: Tensor,
    epsilon: float, kv_heads: int,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    (tokens, heads, size), out = qkv.shape, torch.empty_like(qkv)
    block, steps = power_of_two(size), NORM_STEPS if trains else 1
    rows = blocks(NORM_TILE, block)
    programs = blocks(tokens * heads, rows * steps)
    shares = qkv.new_empty(programs, 2, size, dtype=torch.float32) if trains else None
    launch(
        _normalize_heads, (programs,), out, shares, d_out, qkv, q_weight, k_weight, tokens * heads,
        epsilon, heads, kv_heads, STEPS=steps, SIZE=size, BLOCK=block, ROWS=rows,
    )  # fmt: skip
    return out, shares


@triton.jit(do_not_specialize=["rows"])
def _normalize_heads(
    out: tl.tensor, shares: tl.tensor, d_out: tl.tensor, qkv: tl.tensor,
    q_weight: tl.tensor, k_weight: tl.tensor, rows: tl.tensor, epsilon: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    STEPS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A row is one head of one token. With `d_out`, it is the backward pass."""
    program, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    q_gain = tl.load(q_weight + column, column < SIZE, 0.0).to(tl.float32)
    k_gain = tl.load(k_weight + column, column < SIZE, 0.0).to(tl.float32)
    d_q_gain, d_k_gain = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for step in range(STEPS):
        row = (program * STEPS + step) * ROWS + tl.arange(0, ROWS)[:, None]
        at, inside = row * SIZE + column, (row < rows) & (column < SIZE)
        is_q, is_v = row % HEADS < HEADS - 2 * KV_HEADS, row % HEADS >= HEADS - KV_HEADS
        x, gain = tl.load(qkv + at, inside, 0.0).to(tl.float32), tl.where(is_q, q_gain, k_gain)
        scale = tl.where((row >= rows) | is_v, 0.0, inverse_rms(x, epsilon, SIZE))
        unit = x * scale
        if d_out is None:
            tl.store(out + at, tl.where(is_v, x, unit * gain), inside)
        else:
            d = tl.load(d_out + at, inside, 0.0).to(tl.float32)
            tl.store(out + at, tl.where(is_v, d, through_norm(d * gain, unit, scale, SIZE)), inside)
            d_q_gain += tl.where(is_q, d * unit, 0.0)
            d_k_gain += tl.where(is_q, 0.0, d * unit)
    if shares is not None:
        own = shares + 2 * program * SIZE + column
        tl.store(own, tl.sum(d_q_gain, 0, keep_dims=True), column < SIZE)
        tl.store(own + SIZE, tl.sum(d_k_gain, 0, keep_dims=True), column < SIZE)
