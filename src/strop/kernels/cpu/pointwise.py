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
    serial,
    store,
)


class Op(torch.autograd.Function):
    @classmethod
    def run(cls, *arguments: Any) -> Any:
        """Skips autograd when it is off: at decoding's sizes it costs more than the kernel."""
        return cls.apply(*arguments) if torch.is_grad_enabled() else cls.forward(None, *arguments)


class AddRmsNorm(Op):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        out, total = x.new_empty(x.shape), x.new_empty(x.shape)
        residual = x.new_zeros(x.shape) if residual is None else residual
        _add_norm(*map(as_array, (out, total, x, residual, weight)), epsilon)
        if ctx:
            ctx.save_for_backward(total, weight)
            ctx.epsilon = epsilon
        return out, total

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        total, weight = ctx.saved_tensors
        d_x, d_weight = torch.empty_like(total), None
        scales = torch.empty(len(total), dtype=torch.float32)
        _add_norm_backward(*map(as_array, (d_x, scales, *gradients, total, weight)), ctx.epsilon)
        if ctx.needs_input_grad[2]:
            d_weight = (scales @ (gradients[0].float() * total)).to(weight.dtype)
        return d_x, d_x if ctx.needs_input_grad[1] else None, d_weight, None


@serial
def _inverse_rms(row: Pointer, width: int, epsilon: float) -> Any:
    squares = ZERO
    for i in range(width):
        squares += load(row, i) * load(row, i)
    return np.float32(1 / np.sqrt(squares / width + epsilon))


@parallel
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


class SplitAndRotate(Op):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, kv_heads: int
    ) -> tuple[Tensor, ...]:
        tokens, heads, size = qkv.shape
        counts = heads - 2 * kv_heads, kv_heads, kv_heads
        parts = tuple(qkv.new_empty(tokens, count, size) for count in counts)
        _rotate(*map(as_array, (qkv, *parts, cos, sin)), False)
        if ctx:
            ctx.save_for_backward(cos, sin)
            ctx.shape = qkv.shape
        return parts

    @staticmethod
    def backward(ctx: Any, *d_parts: Tensor) -> tuple[Tensor | None, ...]:
        d_qkv = d_parts[0].new_empty(ctx.shape)
        _rotate(*map(as_array, (d_qkv, *d_parts, *ctx.saved_tensors)), True)
        return d_qkv, None, None, None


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


@parallel
def _rotate(qkv: Array, q: Array, k: Array, v: Array, cos: Array, sin: Array, back: bool) -> None:
    """Fills q, k and v from qkv or, if `back`, the other way round with the inverse rotation."""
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


class SwiGlu(Op):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        _swiglu(as_array(out), as_array(gate_up))
        if ctx:
            ctx.save_for_backward(gate_up)
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        d_gate_up: Tensor = gate_up.new_empty(gate_up.shape)
        _swiglu_backward(*map(as_array, (d_gate_up, *gradients, gate_up)))
        return d_gate_up


@parallel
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
