"""Tries tuned kernels at a model's sizes, and puts the reference in the place of any that fails."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from strop.console import say
from strop.errors import StropError, first_line
from strop.kernels import Kernels
from strop.kernels.layouts import PAGE, Attention, LayerCache, PagedLayout, TreeLayout
from strop.kernels.reference import Factor

# The error that rounding explains, relative to the size of a result.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
BRANCHES = (0, 150), (70, 20), (10, 30)  # each one's first position, and length


@dataclass(frozen=True)
class Sizes:
    """Kernels are built for these."""

    width: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    attention: Attention


def tried(tuned: Kernels, sizes: Sizes, device: torch.device, dtype: torch.dtype) -> Kernels:
    """Backward passes are tried too if gradients are on."""
    plain = Kernels()
    for op in (op for op in vars(plain) if hasattr(Trials, op)):
        try:
            actual = Trials(tuned, sizes, device, dtype, dtype).run(op)
            expected = Trials(plain, sizes, device, dtype, torch.float32).run(op)
            for mine, right in zip(actual, expected, strict=True):
                error = (mine.float() - right).norm() / right.float().norm()
                if not error <= TOLERANCE[dtype]:
                    raise StropError(f"it is {error:.1%} off the reference")
        except Exception as error:  # a compiler can fail in any way
            say(f"The {tuned.name} kernel {op} gives way to a slower one: {first_line(error)}")
            tuned = replace(tuned, **{op: getattr(plain, op)})
    # The reference plans on the host, which a recording would leave out.
    return replace(tuned, record=None) if tuned.paged_attention is plain.paged_attention else tuned


class Trials:
    """Each op on the same small inputs, which are rounded to `dtype` and held in `precision`."""

    def __init__(
        self, kernels: Kernels, sizes: Sizes, device: torch.device,
        dtype: torch.dtype, precision: torch.dtype,
    ) -> None:  # fmt: skip
        self.kernels, self.sizes, self.device = kernels, sizes, device
        self.dtype, self.precision = dtype, precision
        self._generator = torch.Generator().manual_seed(0)

    def run(self, op: str) -> Sequence[Tensor]:
        return getattr(self, op)(getattr(self.kernels, op))

    @torch.no_grad()
    def prepare_matrix(self, op: Callable[..., object]) -> Sequence[Tensor]:
        x, weight, down, up = (self._random(rows, 128) for rows in (3, 128, 16, 16))
        matrix, factors = op(weight), (Factor(down / 16), Factor(up.T.contiguous()))
        return matrix(x), *matrix.adapted(*factors)(x)  # type: ignore[attr-defined, operator]

    prepare_int8_matrix = prepare_matrix

    def transposed_product(self, op: Callable[..., Tensor]) -> Sequence[Tensor]:
        return [op(self._random(37, 48)[:, 16:32], self._random(37, 256), 64, 128)]

    def add_rms_norm(self, op: Callable[..., Sequence[Tensor]]) -> Sequence[Tensor]:
        width = self.sizes.width
        return self._both_ways(lambda *x: op(*x, 1e-5), (5, width), (5, width), (width,))

    def normalize_heads(self, op: Callable[..., Tensor]) -> Sequence[Tensor]:
        kv_heads, size = self.sizes.kv_heads, self.sizes.head_size
        shapes = (5, self.sizes.heads + 2 * kv_heads, size), (size,), (size,)
        return self._both_ways(lambda *x: [op(*x, 1e-5, kv_heads)], *shapes)

    def split_and_rotate(self, op: Callable[..., Sequence[Tensor]]) -> Sequence[Tensor]:
        sizes, angles = self.sizes, self._random(5, self.sizes.head_size // 2).float()
        shape = 5, sizes.heads + 2 * sizes.kv_heads, 2 * angles.shape[1]
        return self._both_ways(lambda x: op(x, angles.cos(), angles.sin(), sizes.kv_heads), shape)

    def swiglu(self, op: Callable[..., Tensor]) -> Sequence[Tensor]:
        return self._both_ways(lambda x: [op(x)], (5, 3072))

    def tree_attention(self, op: Callable[..., Tensor]) -> Sequence[Tensor]:
        positions = np.concatenate([first + np.arange(length) for first, length in BRANCHES])
        is_later = np.tri(len(positions) + 1, len(positions), -1, bool)
        ends = (is_later & (np.append(positions, 0)[:, None] <= positions)).argmax(0)
        layout, how = TreeLayout(positions, ends), self.sizes.attention
        return self._both_ways(lambda *x: [op(*x, layout, how)], *self._qkv(len(positions)))

    @torch.no_grad()
    def paged_attention(self, op: Callable[..., Tensor]) -> Sequence[Tensor]:
        """Two prompts that share a page, and then a token for each."""
        sizes, pages, outputs = self.sizes, np.array([[2, 0], [2, 1]]), []
        cache = LayerCache(
            sizes.kv_heads, sizes.head_size, sizes.head_size, self.precision, self.device
        )
        cache.allocate(3)
        for spans in [(0, PAGE + 3), (PAGE, PAGE + 9)], [(PAGE + n, PAGE + n + 1) for n in (3, 9)]:
            layout = PagedLayout.of(spans, pages)
            qkv = (self._random(*shape) for shape in self._qkv(len(layout.slots)))
            outputs.append(op(*qkv, cache, layout, sizes.attention))
        return outputs

    def target_logprobs(self, op: Callable[..., Sequence[Tensor]]) -> Sequence[Tensor]:
        logits, targets = self._random(2, self.sizes.vocabulary), torch.tensor([0, 3])
        return op(logits, targets.to(self.device), torch.tensor([1, 0.7]).to(self.device))

    def sample(self, op: Callable[..., Sequence[Tensor]]) -> Sequence[Tensor]:
        logits = self._random(3, self.sizes.vocabulary).float() * 10  # far from any tie
        settings = [0, 0, 1, 0, 0.5], [1, 0, 1, 0, 0.5], [2, 8, 0.9, 0.01, 0.3]
        return op(logits, torch.tensor(settings))

    def _qkv(self, tokens: int) -> list[tuple[int, ...]]:
        sizes = self.sizes
        return [(tokens, n, sizes.head_size) for n in (sizes.heads, sizes.kv_heads, sizes.kv_heads)]

    def _both_ways(
        self, op: Callable[..., Sequence[Tensor]], *shapes: tuple[int, ...]
    ) -> Sequence[Tensor]:
        inputs = [self._random(*shape).requires_grad_() for shape in shapes]
        outputs = op(*inputs)
        if not torch.is_grad_enabled():
            return outputs
        upstream = [self._random(*output.shape) for output in outputs]
        return *outputs, *torch.autograd.grad(outputs, inputs, upstream)

    def _random(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self._generator).to(self.dtype)
        return values.to(self.device, self.precision)
