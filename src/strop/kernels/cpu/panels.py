"""Matrix products for x86, with an adapter's low-rank term added in the same pass."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor

from strop.kernels import reference
from strop.kernels.cpu.scalars import (
    ONE,
    ZERO,
    Array,
    as_array,
    at,
    copy_scaled,
    load,
    parallel,
    serial,
    store_integer,
    workers,
)
from strop.kernels.cpu.tile import COLUMNS, ROWS, multiply_scaled_strip, multiply_strip
from strop.kernels.reference import Adapted, Factor, Matrix

# A block of the input and of the sums stays in the L2 cache while the weights stream past.
BLOCK_ROWS, BLOCK_DEPTH, BLOCK_PANELS = 20 * ROWS, 576, 8
# Two int16 vectors of this length have a dot product that fits int32 (Cauchy-Schwarz).
INTEGER_LENGTH = 32700


class Panels(NamedTuple):
    values: Array  # [panels, depth, COLUMNS]
    scales: Array  # [slices of the depth, outputs], for integers
    spans: Array  # [panels, 2] the part of the depth that can be non-zero


class PanelMatrix(Matrix):
    """A weight cut into panels of `COLUMNS` outputs.

    fp32 products are exact fp32. Their weights are still stored as bf16 if that loses nothing, as
    with most checkpoints, so that decoding reads half the memory.

    bf16 products are done in int16, which AVX2 multiplies faster than floats. Each slice of a row
    is scaled to a fixed length, which keeps more of a typical value's bits than bf16 has.
    int8 weights are widened as they are read, and multiplied in the same way.
    """

    factor_dtype = torch.float32

    def __init__(self, weight: Tensor, int8: bool = False) -> None:
        self.outputs, self.integers = len(weight), int8 or weight.dtype is torch.bfloat16
        if not self.integers and _holds_bfloat16_values(weight):
            weight = weight.bfloat16()
        self.panels = _pack(weight, None, self.integers, int8)

    def __call__(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x), self.outputs)
        _multiply(as_array(out), *self._input(x), *self.panels, *_NO_LOW_RANK, workers())
        return out

    def adapted(self, first: Factor, second: Factor) -> Adapted:
        narrow, wide = _pack(*first, self.integers), _pack(*second, integers=False)

        def multiply(x: Tensor) -> tuple[Tensor, Tensor]:
            inputs, out = self._input(x), x.new_empty(len(x), self.outputs)
            low = np.empty((len(x), len(first.weight)), np.float32)
            _multiply(low, *inputs, *narrow, *_NO_LOW_RANK, workers())
            _multiply(as_array(out), *inputs, *self.panels, low, wide.values, wide.spans, workers())
            return out, torch.from_numpy(low)

        return multiply

    def _input(self, x: Tensor) -> tuple[Array, Array]:
        return _as_integer_pairs(x) if self.integers else (as_array(x), _NO_SCALES)


_NO_SCALES = np.zeros((0, 0), np.float32)
_NO_LOW_RANK = _NO_SCALES, np.zeros((0, 0, 0), np.float32), np.zeros((0, 2), np.int64)


def _holds_bfloat16_values(weight: Tensor) -> bool:
    return all(torch.equal(part.bfloat16().float(), part) for part in weight.split(1024))


def _pack(weight: Tensor, pattern: Tensor | None, integers: bool, int8: bool = False) -> Panels:
    def padded(matrix: Tensor) -> Tensor:
        missing = -len(matrix) % COLUMNS
        return F.pad(matrix, (0, 0, 0, missing)) if missing else matrix

    weight, scales = padded(weight), _NO_SCALES
    spans = np.tile(np.array([0, weight.shape[1]]), (len(weight) // COLUMNS, 1))
    if pattern is not None:
        used = padded(pattern).unflatten(0, (-1, COLUMNS)).any(1).numpy()
        spans = np.stack([used.argmax(1), weight.shape[1] - used[:, ::-1].argmax(1)], axis=1)
    if integers:
        pairs, scales = (_as_byte_pairs if int8 else _as_integer_pairs)(weight)
        weight, spans = torch.from_numpy(pairs), (spans + np.array([0, 1])) // 2
    return Panels(as_array(weight.unflatten(0, (-1, COLUMNS)).mT), scales, spans)


def _as_integer_pairs(x: Tensor) -> tuple[Array, Array]:
    depth = (x.shape[1] + 1) // 2
    pairs = np.empty((len(x), depth), np.int32)
    scales = np.empty((-(-depth // BLOCK_DEPTH), len(x)), np.float32)
    _round_to_integers(pairs.view(np.int16), scales, as_array(x))
    return pairs, scales


def _as_byte_pairs(weight: Tensor) -> tuple[Array, Array]:
    integers, scales = reference.round_to_int8(F.pad(weight, (0, weight.shape[1] % 2)))
    pairs = as_array(integers).view(np.int16)
    return pairs, np.tile(scales.numpy(), (-(-pairs.shape[1] // BLOCK_DEPTH), 1))


@serial
def _share(total: int, parts: int, part: int | np.int64) -> tuple[int, int]:
    """The start and end of one of several nearly equal parts."""
    return int(total * part // parts), int(total * (part + 1) // parts)


@parallel
def _round_to_integers(integers: Array, scales: Array, x: Array) -> None:
    rows, width = x.shape
    for row in prange(rows):
        integers[row, -1] = 0  # pads an odd width
        for part in range(len(scales)):
            first, end = _share(integers.shape[1] // 2, len(scales), part)
            source, count = at(x, row * width + 2 * first), min(2 * end, width) - 2 * first
            squares = 0.0  # in fp64, where the squares of tiny gradients don't vanish
            for i in range(count):
                squares += np.float64(load(source, i)) * np.float64(load(source, i))
            scales[part, row] = scale = np.float32(np.sqrt(squares) / INTEGER_LENGTH)
            inverse = ONE / scale if scale > 1e-37 else ZERO
            target = at(integers, row * integers.shape[1] + 2 * first)
            for i in range(count):
                store_integer(target, i, load(source, i) * inverse)


@parallel
def _multiply(
    out: Array, x: Array, x_scales: Array, values: Array, scales: Array, spans: Array,
    low: Array, low_values: Array, low_spans: Array, workers: int,
) -> None:  # fmt: skip
    (rows, depth), outputs = x.shape, out.shape[1]
    panels, rank, stride = len(values), low.shape[1], BLOCK_PANELS * COLUMNS + 16
    blocks, slices = -(-rows // BLOCK_ROWS), -(-depth // BLOCK_DEPTH)
    for worker in prange(workers):
        sums = np.empty(min(rows, BLOCK_ROWS) * stride, np.float32)
        task, last_task = _share(blocks * panels, workers, np.int64(worker))
        while task < last_task:
            top, bottom = _share(rows, blocks, task // panels)
            first = task % panels
            count = min(BLOCK_PANELS, panels - first, last_task - task)
            task += count
            for part in range(slices):
                begin, end = _share(depth, slices, part)
                for panel in range(first, first + count):
                    start = max(begin, spans[panel, 0])
                    multiply_scaled_strip(
                        at(sums, (panel - first) * COLUMNS), stride,
                        at(x, top * depth + start), depth, 1,
                        at(values, (panel * depth + start) * COLUMNS), COLUMNS,
                        bottom - top, min(end, spans[panel, 1]) - start, part > 0,
                        at(x_scales, part * rows + top),
                        at(scales, (part * panels + panel) * COLUMNS),
                    )  # fmt: skip
            for panel in range(first, first + count if rank else 0):
                start = low_spans[panel, 0]
                multiply_strip(
                    at(sums, (panel - first) * COLUMNS), stride,
                    at(low, top * rank + start), rank, 1,
                    at(low_values, (panel * rank + start) * COLUMNS), COLUMNS,
                    bottom - top, low_spans[panel, 1] - start, True,
                )  # fmt: skip
            columns = min(count * COLUMNS, outputs - first * COLUMNS)
            for row in range(top, bottom):
                target = at(out, row * outputs + first * COLUMNS)
                copy_scaled(target, at(sums, (row - top) * stride), columns, ONE)


def transposed_product(narrow: Tensor, wide: Tensor, first: int, count: int) -> Tensor:
    if count % COLUMNS:
        return reference.transposed_product(narrow, wide, first, count)
    out = np.zeros((narrow.shape[1], count), np.float32)
    _multiply_transposed(out, as_array(narrow.float()), as_array(wide), first, workers())
    return torch.from_numpy(out)


@parallel
def _multiply_transposed(out: Array, narrow: Array, wide: Array, first: int, workers: int) -> None:
    (rank, width), (rows, stride), step = out.shape, wide.shape, 48
    for worker in prange(workers):
        begin, end = _share(width // COLUMNS, workers, np.int64(worker))
        for row in range(0, rows, step):
            a, depth = at(narrow, row * rank), min(step, rows - row)
            for column in range(begin * COLUMNS, end * COLUMNS, COLUMNS):
                b = at(wide, row * stride + first + column)
                multiply_strip(at(out, column), width, a, 1, rank, b, stride, rank, depth, True)
