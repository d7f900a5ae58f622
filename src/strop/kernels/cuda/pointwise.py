"""Norm, RoPE and SwiGLU, each in one pass over memory, forward and backward."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from strop.kernels.cuda.launching import blocks, launch
from strop.kernels.layouts import power_of_two

NORM_TILE = 2048  # values that a program has at once, unless one row is wider
NORM_STEPS = 8  # tiles whose gradient for the weight a program adds up
SWIGLU_TILE = 1024


def add_norm(
    out: Tensor, total: Tensor, x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float
) -> None:
    tile = _norm_tile(x)
    grid = (blocks(len(x), tile["ROWS"]),)
    launch(_add_norm, grid, out, total, x, residual, weight, len(x), epsilon, **tile)


def add_norm_backward(
    d_x: Tensor, d_out: Tensor, d_total: Tensor, total: Tensor,
    weight: Tensor, epsilon: float, trains_weight: bool,
) -> Tensor | None:  # fmt: skip
    tile, steps = _norm_tile(total), NORM_STEPS if trains_weight else 1
    programs = blocks(len(total), tile["ROWS"] * steps)
    shares = total.new_empty(programs, len(weight), dtype=torch.float32) if trains_weight else None
    launch(
        _add_norm_backward, (programs,), d_x, shares, d_out, d_total, total, weight,
        len(total), epsilon, STEPS=steps, **tile,
    )  # fmt: skip
    return None if shares is None else shares.sum(0).to(weight.dtype)


def _norm_tile(x: Tensor) -> dict[str, int]:
    block = power_of_two(x.shape[1])
    warps = min(max(block // 512, 4), 32)
    return dict(WIDTH=x.shape[1], BLOCK=block, ROWS=blocks(NORM_TILE, block), num_warps=warps)  # noqa: C408


@triton.jit
def inverse_rms(x: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + epsilon)


@triton.jit
def through_norm(
    d_unit: tl.tensor, unit: tl.tensor, scale: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """The gradient of x, where unit = x * scale, and scale is x's inverse RMS."""
    return scale * (d_unit - unit * (tl.sum(d_unit * unit, 1, keep_dims=True) / WIDTH))


@triton.jit(do_not_specialize=["rows"])
def _add_norm(
    out: tl.tensor, total: tl.tensor, x: tl.tensor, residual: tl.tensor, weight: tl.tensor,
    rows: tl.tensor, epsilon: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    at, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
    summed = tl.load(x + at, inside, 0.0)
    if residual is not None:
        added = tl.load(residual + at, inside, 0.0).to(tl.float32)
        summed = (summed.to(tl.float32) + added).to(summed.dtype)
    tl.store(total + at, summed, inside)
    wide, gain = summed.to(tl.float32), tl.load(weight + column, column < WIDTH).to(tl.float32)
    tl.store(out + at, wide * inverse_rms(wide, epsilon, WIDTH) * gain, inside)


@triton.jit(do_not_specialize=["rows"])
def _add_norm_backward(
    d_x: tl.tensor, shares: tl.tensor, d_out: tl.tensor, d_total: tl.tensor,
    total: tl.tensor, weight: tl.tensor, rows: tl.tensor, epsilon: tl.tensor,
    STEPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    program, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    gain = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    d_gain = tl.zeros((ROWS, BLOCK), tl.float32)
    for step in range(STEPS):
        row = (program * STEPS + step) * ROWS + tl.arange(0, ROWS)[:, None]
        at, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
        x = tl.load(total + at, inside, 0.0).to(tl.float32)
        d = tl.load(d_out + at, inside, 0.0).to(tl.float32)
        scale = tl.where(row < rows, inverse_rms(x, epsilon, WIDTH), 0.0)
        unit = x * scale
        past_norm = tl.load(d_total + at, inside, 0.0).to(tl.float32)
        tl.store(d_x + at, through_norm(d * gain, unit, scale, WIDTH) + past_norm, inside)
        d_gain += d * unit
    if shares is not None:
        share = tl.sum(d_gain, 0, keep_dims=True)
        tl.store(shares + program * WIDTH + column, share, column < WIDTH)


def rotate(
    qkv: Tensor, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, back: bool
) -> None:
    tokens, heads, size = q.shape
    launch(_rotate, (tokens,), qkv, q, k, v, cos, sin, heads, k.shape[1], size // 2, back)


@triton.jit
def _rotate(
    qkv: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, BACK: tl.constexpr,
) -> None:  # fmt: skip
    token, size = tl.program_id(0).to(tl.int64), 2 * HALF
    i = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    c, s = tl.load(cos + token * HALF + i, i < HALF), tl.load(sin + token * HALF + i, i < HALF)
    row, kv = qkv + token * (HEADS + 2 * KV_HEADS) * size, token * KV_HEADS * size
    _move_heads(row, q + token * HEADS * size, c, s, i, HEADS, HALF, BACK)
    _move_heads(row + HEADS * size, k + kv, c, s, i, KV_HEADS, HALF, BACK)
    _move_heads(row + (HEADS + KV_HEADS) * size, v + kv, 1.0, 0.0, i, KV_HEADS, HALF, BACK)


@triton.jit
def _move_heads(
    joined: tl.tensor, part: tl.tensor, cos: tl.tensor, sin: tl.tensor, i: tl.tensor,
    HEADS: tl.constexpr, HALF: tl.constexpr, BACK: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    at, inside = head * 2 * HALF + i, (head < HEADS) & (i < HALF)
    if BACK:
        source, target, sin = part + at, joined + at, -sin
    else:
        source, target = joined + at, part + at
    first = tl.load(source, inside).to(tl.float32)
    second = tl.load(source + HALF, inside).to(tl.float32)
    tl.store(target, first * cos - second * sin, inside)
    tl.store(target + HALF, second * cos + first * sin, inside)


def swiglu(out: Tensor, gate_up: Tensor) -> None:
    rows, width = out.shape
    launch(_swiglu, (rows, blocks(width, SWIGLU_TILE)), out, gate_up, None, width, SWIGLU_TILE)


def swiglu_backward(d_gate_up: Tensor, d_out: Tensor, gate_up: Tensor) -> None:
    rows, width = d_out.shape
    grid = rows, blocks(width, SWIGLU_TILE)
    launch(_swiglu, grid, d_gate_up, gate_up, d_out, width, SWIGLU_TILE)


@triton.jit
def _swiglu(
    out: tl.tensor, gate_up: tl.tensor, d_out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """With `d_out`, it is the backward pass."""
    start = tl.program_id(0).to(tl.int64) * width
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gates, inside = 2 * start + column, column < width
    gate = tl.load(gate_up + gates, inside).to(tl.float32)
    up = tl.load(gate_up + gates + width, inside).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    if d_out is None:
        tl.store(out + start + column, gate * sigmoid * up, inside)
    else:
        d = tl.load(d_out + start + column, inside).to(tl.float32) * sigmoid
        tl.store(out + gates, d * up * (1 + gate * (1 - sigmoid)), inside)
        tl.store(out + gates + width, d * gate, inside)
