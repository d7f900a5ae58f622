"""Norm, RoPE and SwiGLU, each in one pass over memory, forward and backward."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from strop.kernels.cpu.scalars import (
    ONE,
    ZERO,
    Array,
    Pointer,
    as_array,
    at,
    copy_scaled,
    exp,
    load,
    parallel,
    parallel_rows,
    serial,
    store,
)


def add_norm(
    out: Tensor, total: Tensor, x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float
) -> None:
    residual = x.new_zeros(x.shape) if residual is None else residual
    _add_norm(*map(as_array, (out, total, x, residual, weight)), epsilon)


def add_norm_backward(
    d_x: Tensor, d_out: Tensor, d_total: Tensor, total: Tensor,
    weight: Tensor, epsilon: float, trains_weight: bool,
) -> Tensor | None:  # fmt: skip
    scales = torch.empty(len(total), dtype=torch.float32)
    _add_norm_backward(*map(as_array, (d_x, scales, d_out, d_total, total, weight)), epsilon)
    return (scales @ (d_out.float() * total)).to(weight.dtype) if trains_weight else None


@serial
def _inverse_rms(row: Pointer, width: int, epsilon: float) -> Any:
    squares = ZERO
    for i in range(width):
        squares += load(row, i) * load(row, i)
    return np.float32(1 / np.sqrt(squares / width + epsilon))


@parallel_rows
def _add_norm(
    out: Array, total: Array, x: Array, residual: Array, weight: Array, epsilon: float
) -> None:
    rows, width = x.shape
    for row in prange(rows):
        start = row * width
        summed = at(total, start)
        for i in range(width):
            store(summed, i, load(at(x, start), i) + load(at(residual, start), i))
        scale = _inverse_rms(summed, width, epsilon)
        for i in range(width):
            store(at(out, start), i, load(summed, i) * scale * load(at(weight, 0), i))


@parallel
def _add_norm_backward(
    d_x: Array, scales: Array, d_out: Array, d_total: Array,
    total: Array, weight: Array, epsilon: float,
) -> None:  # fmt: skip
    rows, width = total.shape
    for row in prange(rows):
        start = row * width
        x, d, w = at(total, start), at(d_out, start), at(weight, 0)
        scales[row] = scale = _inverse_rms(x, width, epsilon)
        along_x = ZERO
        for i in range(width):
            along_x += load(d, i) * load(w, i) * load(x, i)
        along_x *= scale * scale / np.float32(width)
        for i in range(width):
            through_norm = scale * (load(d, i) * load(w, i) - load(x, i) * along_x)
            store(at(d_x, start), i, through_norm + load(at(d_total, start), i))


def rotate(
    qkv: Tensor, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, back: bool
) -> None:
    _rotate(*map(as_array, (qkv, q, k, v, cos, sin)), back)


@serial
def _rotate_heads(
    joined: Pointer, part: Pointer, heads: int, half: int, cos: Pointer, sin: Pointer, back: bool
) -> None:
    source, target, sign = (part, joined, -ONE) if back else (joined, part, ONE)
    for start in range(0, heads * 2 * half, 2 * half):
        first, second = at(source, start), at(source, start + half)
        for i in range(half):
            store(target, start + i, load(first, i) * cos[i] - load(second, i) * sin[i] * sign)
        for i in range(half):
            turned = load(second, i) * cos[i] + load(first, i) * sin[i] * sign
            store(target, start + half + i, turned)


@parallel_rows
def _rotate(qkv: Array, q: Array, k: Array, v: Array, cos: Array, sin: Array, back: bool) -> None:
    tokens, heads, size = q.shape
    kv_heads, half = k.shape[1], size // 2
    q_width, kv_width = heads * size, kv_heads * size
    for token in prange(tokens):
        row = at(qkv, token * (q_width + 2 * kv_width))
        c, s = at(cos, token * half), at(sin, token * half)
        _rotate_heads(row, at(q, token * q_width), heads, half, c, s, back)
        _rotate_heads(at(row, q_width), at(k, token * kv_width), kv_heads, half, c, s, back)
        joined, part = at(row, q_width + kv_width), at(v, token * kv_width)
        copy_scaled(joined if back else part, part if back else joined, kv_width, ONE)


def swiglu(out: Tensor, gate_up: Tensor) -> None:
    _swiglu(as_array(out), as_array(gate_up))


def swiglu_backward(d_gate_up: Tensor, d_out: Tensor, gate_up: Tensor) -> None:
    _swiglu_backward(*map(as_array, (d_gate_up, d_out, gate_up)))


@parallel_rows
def _swiglu(out: Array, gate_up: Array) -> None:
    rows, width = out.shape
    for row in prange(rows):
        gates, ups = at(gate_up, 2 * row * width), at(gate_up, (2 * row + 1) * width)
        for i in range(width):
            gate = load(gates, i)
            store(at(out, row * width), i, gate * load(ups, i) / (ONE + exp(-gate)))


@parallel
def _swiglu_backward(d_gate_up: Array, d_out: Array, gate_up: Array) -> None:
    rows, width = d_out.shape
    for row in prange(rows):
        gates, ups = at(gate_up, 2 * row * width), at(gate_up, (2 * row + 1) * width)
        d_gates, d_ups = at(d_gate_up, 2 * row * width), at(d_gate_up, (2 * row + 1) * width)
        for i in range(width):
            gate = load(gates, i)
            sigmoid = ONE / (ONE + exp(-gate))
            d = load(at(d_out, row * width), i) * sigmoid
            store(d_gates, i, d * load(ups, i) * (ONE + gate * (ONE - sigmoid)))
            store(d_ups, i, d * gate)
