"""Products with weights. cuBLAS does the large ones; small and int8 ones are one kernel each."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from strop.kernels import reference
from strop.kernels.cuda.launching import blocks, launch
from strop.kernels.layouts import power_of_two
from strop.kernels.reference import Adapted, Factor, Int8Matrix, Matrix

# Up to these sizes a product takes about as long as starting it, so one launch beats three.
SMALL_ROWS, SMALL_WEIGHT_BYTES = 64, 32 << 20
MOST_FUSED_RANK = 64  # each program computes the low-rank step for itself


class CudaMatrix(Matrix):
    def adapted(self, first: Factor, second: Factor) -> Adapted:
        weight, narrow, wide = self.weight, *(f.weight.to(self.dtype) for f in (first, second))
        is_small = weight.nbytes <= SMALL_WEIGHT_BYTES and _can_fuse(weight, narrow, wide)

        def multiply(x: Tensor) -> tuple[Tensor, Tensor]:
            if is_small and len(x) <= SMALL_ROWS:
                return _fused(x, weight, None, narrow, wide)
            # In this order the adapter's share joins the sums while they are still fp32.
            low = F.linear(x, narrow)
            return F.linear(low, wide).addmm_(x, weight.T), low

        return multiply


class CudaInt8Matrix(Int8Matrix):
    """The integers are widened in registers, so only they cross the memory bus."""

    def __call__(self, x: Tensor) -> Tensor:
        return _fused(x, self.weight.contiguous(), self.scales, None, None)[0]

    def adapted(self, first: Factor, second: Factor) -> Adapted:
        narrow, wide = (factor.weight.to(self.dtype) for factor in (first, second))
        if not _can_fuse(self.weight, narrow, wide):
            return super().adapted(first, second)
        return lambda x: _fused(x, self.weight, self.scales, narrow, wide)


def transposed_product(narrow: Tensor, wide: Tensor, first: int, count: int) -> Tensor:
    if wide.dtype is torch.float32 or not wide.is_cuda:
        return reference.transposed_product(narrow, wide, first, count)
    return torch.mm(narrow.T.to(wide.dtype), wide.narrow(1, first, count), out_dtype=torch.float32)


def _can_fuse(weight: Tensor, narrow: Tensor, wide: Tensor) -> bool:
    return len(narrow) <= MOST_FUSED_RANK and all(m.is_contiguous() for m in (weight, narrow, wide))


def _fused(
    x: Tensor, weight: Tensor, scales: Tensor | None, narrow: Tensor | None, wide: Tensor | None
) -> tuple[Tensor, Tensor]:
    (outputs, depth), rank = weight.shape, 0 if narrow is None else len(narrow)
    out, low = x.new_empty(len(x), outputs), x.new_empty(len(x), rank)
    rows, columns = 16 if len(x) <= 16 else 64, 32 if outputs < 8192 else 64
    launch(
        _multiply, (blocks(len(x), rows), blocks(outputs, columns)),
        out, low if rank else None, x.contiguous(), weight, scales, narrow, wide,
        len(x), outputs, depth, rank, ROWS=rows, COLUMNS=columns, RANK=power_of_two(rank, 16),
        STEP=32 if x.dtype is torch.float32 else 128 if rows == 16 else 64,
    )  # fmt: skip
    return out, low


@triton.jit
def _tile(
    matrix: tl.tensor, row: tl.tensor, rows: tl.tensor, column: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    inside = (row[:, None] < rows) & (column[None, :] < columns)
    return tl.load(matrix + row[:, None].to(tl.int64) * columns + column[None, :], inside, 0)


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    out: tl.tensor, low: tl.tensor, x: tl.tensor, weight: tl.tensor, scales: tl.tensor,
    narrow: tl.tensor, wide: tl.tensor,
    rows: tl.tensor, outputs: tl.tensor, depth: tl.tensor, rank: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, RANK: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """out = x @ weight.T * scales + low @ wide.T, where low = x @ narrow.T."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    output, ranks = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, RANK)
    sums, low_sums = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, RANK), tl.float32)
    for start in range(0, depth, STEP):
        along = start + tl.arange(0, STEP)
        inputs = _tile(x, row, rows, along, depth)
        weights = _tile(weight, output, outputs, along, depth).to(inputs.dtype)
        sums = tl.dot(inputs, tl.trans(weights), sums, input_precision="ieee")
        if low is not None:
            down = _tile(narrow, ranks, rank, along, depth)
            low_sums = tl.dot(inputs, tl.trans(down), low_sums, input_precision="ieee")
    if scales is not None:
        sums *= tl.load(scales + output, output < outputs)[None, :]
    line = row[:, None].to(tl.int64)
    if low is not None:
        up = _tile(wide, output, outputs, ranks, rank)
        sums = tl.dot(low_sums.to(up.dtype), tl.trans(up), sums, input_precision="ieee")
        if tl.program_id(1) == 0:
            tl.store(low + line * rank + ranks, low_sums, (line < rows) & (ranks < rank))
    tl.store(out + line * outputs + output, sums, (line < rows) & (output < outputs))
