"""Weights laid out for fast products on x86, with a low-rank term added in the same pass."""

from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor

from strop.kernels import reference
from strop.kernels.cpu.scalars import FEATURES, Array, as_array, at, parallel, workers
from strop.kernels.cpu.tile import COLUMNS, ROWS, multiply_strip
from strop.kernels.reference import LowRank, Matrix

# A block of the input this size stays in the L2 cache while the weights stream past it.
BLOCK_ROWS, BLOCK_DEPTH = 20 * ROWS, 768


def has_native_bfloat16() -> bool:
    return "+avx512bf16" in FEATURES and torch.backends.mkldnn.is_available()


def prepare_matrix(weight: Tensor, pattern: Tensor | None = None) -> Matrix:
    if "+avx2" not in FEATURES:
        return Matrix(weight)  # on Arm, the platform's BLAS knows the matrix units best
    if weight.dtype is torch.bfloat16 and has_native_bfloat16():
        return OneDnnMatrix(weight)
    return PanelMatrix(weight, pattern)


class OneDnnMatrix(Matrix):
    """Pre-packed for oneDNN. These ops are private to torch, so they appear only here."""

    def __init__(self, weight: Tensor, pattern: Tensor | None = None) -> None:
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), BLOCK_ROWS)

    def __call__(self, x: Tensor, low_rank: LowRank | None = None) -> Tensor:
        linear = torch.ops.mkldnn._linear_pointwise
        product: Tensor = linear(x, self.packed, None, "none", [], "")
        return product if low_rank is None else product.add_(low_rank[1](low_rank[0]))


class PanelMatrix(Matrix):
    """Cut into panels of `COLUMNS` outputs. All arithmetic is fp32.

    Most checkpoints hold bf16 values. Those are kept as bf16 even for fp32 work: the result is the
    same, and decoding reads half the memory.
    """

    def __init__(self, weight: Tensor, pattern: Tensor | None = None) -> None:
        self.outputs, depth = weight.shape
        if _holds_bfloat16_values(weight):
            weight = weight.bfloat16()
        panels = _as_panels(weight)
        self.panels = as_array(panels)
        self.spans = np.tile(np.array([0, depth]), (len(panels), 1))
        if pattern is not None:
            used = _as_panels(pattern).any(2).numpy()
            self.spans = np.stack([used.argmax(1), depth - used[:, ::-1].argmax(1)], axis=1)

    def __call__(self, x: Tensor, low_rank: LowRank | None = None) -> Tensor:
        out = torch.empty(len(x), len(self.panels) * COLUMNS, dtype=torch.float32)
        inputs = as_array(x.float())
        if low_rank is None:
            extra = inputs, self.panels, _NO_SPANS
        else:
            up = cast(PanelMatrix, low_rank[1])
            extra = as_array(low_rank[0].float()), up.panels, up.spans
        _multiply(out.numpy(), inputs, self.panels, self.spans, *extra, workers())
        if out.shape[1] != self.outputs:
            out = out[:, : self.outputs].contiguous()
        return out.to(x.dtype)


_NO_SPANS = np.zeros((0, 2), dtype=np.int64)


def _holds_bfloat16_values(weight: Tensor) -> bool:
    if weight.dtype is torch.bfloat16:
        return True
    # The first row settles it at once for trained weights.
    return all(torch.equal(part.bfloat16().float(), part) for part in (weight[0], weight))


def _as_panels(matrix: Tensor) -> Tensor:
    """[outputs, depth] -> [panels, depth, COLUMNS]"""
    if missing := -len(matrix) % COLUMNS:
        matrix = F.pad(matrix, (0, 0, 0, missing))
    return matrix.unflatten(0, (-1, COLUMNS)).transpose(1, 2)


@parallel
def _multiply(
    out: Array, x: Array, panels: Array, spans: Array,
    low: Array, up_panels: Array, up_spans: Array, workers: int,
) -> None:  # fmt: skip
    rows, depth = x.shape
    count, width, rank = len(panels), out.shape[1], low.shape[1]
    blocks = (rows + BLOCK_ROWS - 1) // BLOCK_ROWS
    slices = (depth + BLOCK_DEPTH - 1) // BLOCK_DEPTH
    for worker in prange(workers):
        first_task = blocks * count * np.int64(worker) // workers
        end_task = blocks * count * (np.int64(worker) + 1) // workers
        for block in range(first_task // count, (end_task + count - 1) // count):
            row = rows * block // blocks
            height = rows * (block + 1) // blocks - row
            mine = range(max(first_task - block * count, 0), min(end_task - block * count, count))
            for part in range(slices):
                for panel in mine:
                    first, end = spans[panel, 0], spans[panel, 1]
                    start = first + (end - first) * part // slices
                    steps = first + (end - first) * (part + 1) // slices - start
                    c = at(out, row * width + panel * COLUMNS)
                    a, b = at(x, row * depth + start), at(panels, (panel * depth + start) * COLUMNS)
                    multiply_strip(c, width, a, depth, 1, b, COLUMNS, height, steps, part > 0)
                    if len(up_spans) and part == slices - 1:
                        start, steps = up_spans[panel, 0], up_spans[panel, 1] - up_spans[panel, 0]
                        a = at(low, row * rank + start)
                        up = at(up_panels, (panel * rank + start) * COLUMNS)
                        multiply_strip(c, width, a, rank, 1, up, COLUMNS, height, steps, True)


def transposed_product(narrow: Tensor, wide: Tensor) -> Tensor:
    if wide.dtype is not torch.float32 or wide.shape[1] % COLUMNS or wide.stride(1) != 1:
        return reference.transposed_product(narrow, wide)
    out = wide.new_zeros(narrow.shape[1], wide.shape[1])
    _multiply_transposed(out.numpy(), as_array(narrow), wide.detach().numpy(), workers())
    return out


@parallel
def _multiply_transposed(out: Array, narrow: Array, wide: Array, workers: int) -> None:
    (rank, width), stride = out.shape, wide.strides[0] // wide.itemsize
    strips, step = width // COLUMNS, 32
    for worker in prange(workers):
        first, end = (
            strips * np.int64(worker) // workers,
            strips * (np.int64(worker) + 1) // workers,
        )
        for row in range(0, len(wide), step):
            a, depth = at(narrow, row * rank), min(step, len(wide) - row)
            for column in range(first * COLUMNS, end * COLUMNS, COLUMNS):
                b = at(wide, row * stride + column)
                multiply_strip(at(out, column), width, a, 1, rank, b, stride, rank, depth, True)
