"""Linear layers that read the same input, with their LoRA adapters, as one product."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from strop.kernels import Kernels
from strop.kernels.reference import Adapted, Factor, Matrix
from strop.model.noise import SeededDropout


@dataclass
class WeightVersion:
    """Counts changes to the trainable weights. What is derived from them holds for one version."""

    number: int = 0
    updates: int = 0  # only the lasting changes. All ranks agree on it, and completions carry it.


def is_plain_linear(layer: Any) -> bool:
    """Whether this is `nn.Linear` or GPT-2's `Conv1D`, bare or under one ordinary LoRA adapter."""
    if not hasattr(layer, "lora_A"):
        return type(layer) in (nn.Linear, Conv1D)
    unusual = layer.lora_variant or any(layer.lora_bias.values()) or len(layer.lora_A) != 1
    return is_plain_linear(layer.base_layer) and not unusual


@dataclass(frozen=True)
class _Adapter:
    down: Any  # PEFT's A, as a module
    up: Any  # and its B
    scale: float
    outputs: slice  # its place in the joined output
    ranks: slice  # and among the joined ranks


class Projection:
    """Adapters are never merged: in bf16, a small update would round to nothing."""

    def __init__(
        self, layers: list[Any], kernels: Kernels, version: WeightVersion, is_sharded: bool = False
    ) -> None:
        """Sharded weights are whole only during a call, so nothing that is made of them is kept."""
        self.kernels, self.version, self._is_sharded = kernels, version, is_sharded
        self._layers = bases = [getattr(layer, "base_layer", layer) for layer in layers]
        self.biases: list[Tensor] = [base.bias for base in bases if base.bias is not None]
        self.widths: list[int] = [len(weight) for weight in self.weights]
        # A CPU packs a copy in any case, and frozen weights can then stay in their mapped file.
        is_apart = is_sharded or not layers[1:] or (kernels.name == "cpu" and not self.trains_base)
        self._joined = None if is_apart else _join_in_place(self.weights)
        self.adapters: list[_Adapter] = []
        self.rank = 0
        self.dropout: SeededDropout | None = None  # the joined layers share one mask
        for index, layer in enumerate(layers):
            for name, down in getattr(layer, "lora_A", {}).items():
                outputs = slice(sum(self.widths[:index]), sum(self.widths[: index + 1]))
                ranks = slice(self.rank, self.rank + down.out_features)
                up, scale = layer.lora_B[name], layer.scaling[name]
                self.adapters.append(_Adapter(down, up, scale, outputs, ranks))
                if isinstance(dropout := layer.lora_dropout[name], SeededDropout):
                    self.dropout = dropout
                self.rank = ranks.stop
        # Layouts for the forward (False) and backward (True) product, made when first needed.
        self._bases: dict[bool, Matrix] = {}
        self._adapted: dict[bool, Adapted] = {}
        self._apart: dict[bool, list[Matrix]] = {}  # A and B on their own, for dropout
        self._joined_factors: tuple[Factor, Factor] | None = None
        self._are_factors_outdated = True
        self._all_zero: bool | None = None
        self._version = version.number

    def __call__(self, source: Tensor, through: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """The input may be a cheap function of the source. Then it is made again, and not kept."""
        x = through(source) if through else source
        if torch.is_grad_enabled():
            factors = [part.weight for one in self.adapters for part in (one.down, one.up)]
            mask = self.dropout.mask(x) if self.dropout else None
            recipe = source.detach(), through
            out: Tensor = _Project.apply(self, x, mask, *recipe, *self.weights, *factors)
        elif self._adapters_add_nothing():
            out = self._base(backward=False)(x)
        else:
            out = self.multiply(x)[0]
        if not self.biases:
            return out
        bias = torch.cat(self.biases) if self.biases[1:] else self.biases[0]
        return out + bias if out.requires_grad or bias.requires_grad else out.add_(bias)

    @property
    def weights(self) -> list[Tensor]:
        return [one.weight.T if type(one) is Conv1D else one.weight for one in self._layers]

    @property
    def joined(self) -> Tensor:
        if self._joined is not None:
            return self._joined
        first, *others = (weight.detach() for weight in self.weights)
        # FSDP could no longer free memory that NumPy has seen.
        is_copied = others or (self._is_sharded and first.is_cpu)
        return torch.cat([first, *others]) if is_copied else first

    @property
    def trains_base(self) -> bool:
        return any(weight.requires_grad for weight in self.weights)

    @property
    def identity(self) -> tuple[tuple[int, torch.Size], ...]:
        """Equal for projections over the same memory."""
        return tuple((weight.data_ptr(), weight.shape) for weight in self.weights)

    def widened(self, x: Tensor) -> Tensor:
        """Where that costs nothing, so that the result is not rounded."""
        return x if self._is_sharded else x.to(self._base(backward=False).finest_dtype)

    def addresses(self) -> list[int]:
        """Brings all that a decoding pass reads up to date, and says where it is."""
        base, read = self._base(backward=False), [*self.weights, *self.biases]
        read += [value for value in vars(base).values() if isinstance(value, Tensor)]
        if not self._adapters_add_nothing():
            read += [factor.weight for factor in self._factors(False, base.finest_dtype)]
        return [tensor.data_ptr() for tensor in read]

    def share_layouts(self, other: "Projection") -> None:
        self._bases = other._bases
        self._adapted.clear()

    def multiply(
        self, x: Tensor, backward: bool = False, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """`x @ W.T` (or `x @ W`, backward) with the adapters' share, and its low-rank step.

        Dropout's `mask` applies to the adapters' input alone.
        """
        base = self._base(backward)
        if not self.adapters:
            return base(x), None
        if mask is not None:
            return self._multiply_masked(x, base, backward, mask)
        if (adapted := self._adapted.get(backward)) is None:
            adapted = base.adapted(*self._factors(backward, base.finest_dtype))
            if not self._is_sharded:
                self._adapted[backward] = adapted
        return adapted(x)

    def _base(self, backward: bool) -> Matrix:
        self._drop_outdated()
        if (base := self._bases.get(backward)) is None:
            base = self.kernels.prepare_matrix(self.joined.T if backward else self.joined)
            if not self._is_sharded:
                self._bases[backward] = base
        return base

    def _adapters_add_nothing(self) -> bool:
        """As in a new run's reference model."""
        self._drop_outdated()
        if self._all_zero is None:
            self._all_zero = not any(adapter.up.weight.any() for adapter in self.adapters)
        return self._all_zero

    def _drop_outdated(self) -> None:
        if self._version != self.version.number:
            self._version, self._all_zero = self.version.number, None
            self._are_factors_outdated = True
            self._adapted.clear()
            self._apart.clear()
            if self.trains_base:
                self._bases.clear()

    def _multiply_masked(
        self, x: Tensor, base: Matrix, backward: bool, mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        if backward not in self._apart:
            weights = [f.weight.to(x.dtype) for f in self._factors(backward, base.finest_dtype)]
            self._apart[backward] = [self.kernels.prepare_matrix(weight) for weight in weights]
        first, second = self._apart[backward]
        low, out = first(x if backward else x * mask), base(x)
        return out.addcmul_(second(low), mask) if backward else out.add_(second(low)), low

    @torch.no_grad()
    def _factors(self, backward: bool, dtype: torch.dtype) -> tuple[Factor, Factor]:
        """All adapters as one: their A matrices stacked, and their B matrices on a diagonal.

        They are updated in place, where a CUDA graph finds them.
        """
        down, up = self._joined_factors = self._joined_factors or self._blank_factors(dtype)
        if self._are_factors_outdated:
            for adapter in self.adapters:
                down.weight[adapter.ranks] = adapter.down.weight
                place = up.weight[adapter.outputs, adapter.ranks]
                torch.mul(adapter.up.weight, adapter.scale, out=place)
            self._are_factors_outdated = False
        if backward:
            return Factor(up.weight.T), Factor(down.weight.T)
        return down, up

    def _blank_factors(self, dtype: torch.dtype) -> tuple[Factor, Factor]:
        pattern = torch.zeros(sum(self.widths), self.rank, dtype=torch.bool)
        for adapter in self.adapters:
            pattern[adapter.outputs, adapter.ranks] = True
        like = self.adapters[0].down.weight
        down = like.new_empty(self.rank, like.shape[1], dtype=dtype)
        return Factor(down), Factor(like.new_zeros(pattern.shape, dtype=dtype), pattern)


def _join_in_place(weights: list[Tensor]) -> Tensor:
    """One matrix, of which the weights become views, so that joining them costs no memory."""
    first = weights[0].detach()
    if all(_follows(*pair) for pair in pairwise(weights)):  # another model has joined them
        return first.as_strided((sum(map(len, weights)), first.shape[1]), first.stride())
    joined = torch.cat([weight.detach() for weight in weights])
    for weight, view in zip(weights, joined.split([len(w) for w in weights]), strict=True):
        weight.data = view
    return joined


def _follows(first: Tensor, second: Tensor) -> bool:
    is_one_block = first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
    return is_one_block and first.data_ptr() + first.nbytes == second.data_ptr()


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, projection: Projection, x: Tensor, mask: Tensor | None,
        source: Tensor, through: Callable[[Tensor], Tensor] | None, *parameters: Tensor,
    ) -> Tensor:  # fmt: skip
        out, low = projection.multiply(x, mask=mask)
        ctx.projection, ctx.through = projection, through
        ctx.save_for_backward(source if any(ctx.needs_input_grad[5:]) else None, low, mask)
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        projection: Projection = ctx.projection
        (x, low, mask), d_out = ctx.saved_tensors, gradients[0].contiguous()
        x = ctx.through(x) if ctx.through and x is not None else x
        d_x, d_low = projection.multiply(d_out, backward=True, mask=mask)
        d_weights = [None] * len(projection.weights)
        if projection.trains_base:
            dtype = projection.weights[0].dtype
            d_weights = projection.kernels.prepare_matrix(x.T.to(dtype))(d_out.T).split(
                projection.widths
            )
        d_factors: list[Tensor | None] = [None for _ in range(2 * len(projection.adapters))]
        if d_low is not None and x is not None:
            product = projection.kernels.transposed_product
            d_down, d_factors = product(d_low, x if mask is None else x * mask, 0, x.shape[1]), []
            for adapter in projection.adapters:
                first, count = adapter.outputs.start, adapter.up.out_features
                d_up = product(low[:, adapter.ranks], d_out, first, count)
                d_factors += [d_down[adapter.ranks], d_up.T * adapter.scale]
        return None, d_x, None, None, None, *d_weights, *d_factors
