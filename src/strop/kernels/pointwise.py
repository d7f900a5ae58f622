"""Norm, RoPE and SwiGLU for autograd, over a device's own passes through memory."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from strop.kernels.buffers import empty_like


class Passes(Protocol):
    """Each fills its first arguments. All tensors are contiguous."""

    def add_norm(
        self, out: Tensor, total: Tensor, x: Tensor, residual: Tensor | None,
        weight: Tensor, epsilon: float,
    ) -> None: ...  # fmt: skip

    def add_norm_backward(
        self, d_x: Tensor, d_out: Tensor, d_total: Tensor, total: Tensor,
        weight: Tensor, epsilon: float, trains_weight: bool,
    ) -> Tensor | None:  # fmt: skip
        """Returns the weight's gradient."""

    def rotate(
        self, qkv: Tensor, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, back: bool
    ) -> None:
        """Fills q, k and v from qkv or, if `back`, qkv from them with the inverse rotation."""

    def swiglu(self, out: Tensor, gate_up: Tensor) -> None: ...

    def swiglu_backward(self, d_gate_up: Tensor, d_out: Tensor, gate_up: Tensor) -> None: ...


def pointwise_ops(passes: Passes) -> dict[str, Any]:
    """By their names in `Kernels`."""
    ops = {"add_rms_norm": _AddRmsNorm, "split_and_rotate": _SplitAndRotate, "swiglu": _SwiGlu}
    return {name: partial(_run, op.apply, op.forward, passes) for name, op in ops.items()}  # type: ignore[attr-defined]


def _run(apply: Callable[..., Any], forward: Callable[..., Any], *arguments: Any) -> Any:
    """Skips autograd when it is off: at decoding's sizes it costs more than the kernel."""
    return apply(*arguments) if torch.is_grad_enabled() else forward(None, *arguments)


class _AddRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, passes: Passes, x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        out, total = empty_like(x), empty_like(x)
        residual = None if residual is None else residual.contiguous()
        passes.add_norm(out, total, x.contiguous(), residual, weight, epsilon)
        if ctx:
            ctx.save_for_backward(total, weight)
            ctx.passes, ctx.epsilon = passes, epsilon
        return out, total

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        total, weight = ctx.saved_tensors
        d_x, (_, _, has_residual, trains_weight, _) = empty_like(total), ctx.needs_input_grad
        d_weight = ctx.passes.add_norm_backward(
            d_x, *map(Tensor.contiguous, gradients), total, weight, ctx.epsilon, trains_weight
        )
        return None, d_x, d_x if has_residual else None, d_weight, None


class _SplitAndRotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, passes: Passes, qkv: Tensor, cos: Tensor, sin: Tensor, kv_heads: int
    ) -> tuple[Tensor, ...]:
        tokens, heads, size = qkv.shape
        q, k, v = (
            empty_like(qkv, tokens, n, size) for n in (heads - 2 * kv_heads, *[kv_heads] * 2)
        )
        passes.rotate(qkv.contiguous(), q, k, v, cos, sin, False)
        if ctx:
            ctx.save_for_backward(cos, sin)
            ctx.passes, ctx.shape = passes, qkv.shape
        return q, k, v

    @staticmethod
    def backward(ctx: Any, *d_parts: Tensor) -> tuple[Tensor | None, ...]:
        d_qkv = empty_like(d_parts[0], *ctx.shape)
        ctx.passes.rotate(d_qkv, *map(Tensor.contiguous, d_parts), *ctx.saved_tensors, True)
        return None, d_qkv, None, None, None


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, gate_up: Tensor) -> Tensor:
        out = empty_like(gate_up, len(gate_up), gate_up.shape[1] // 2)
        passes.swiglu(out, gate_up := gate_up.contiguous())
        if ctx:
            ctx.save_for_backward(gate_up)
            ctx.passes = passes
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gate_up,) = ctx.saved_tensors
        d_gate_up = empty_like(gate_up)
        ctx.passes.swiglu_backward(d_gate_up, gradients[0].contiguous(), gate_up)
        return None, d_gate_up
