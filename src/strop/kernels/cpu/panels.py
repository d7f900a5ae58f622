"""Matrix products for x86, with an adapter's low-rank term added in the same pass."""

from typing import NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from strop.kernels import reference
from strop.kernels.buffers import empty_like
from strop.kernels.cpu.rounding import BYTE_INPUTS, BYTE_WEIGHTS, SHORTS, rounded
from strop.kernels.cpu.scalars import (
    ONE,
    Array,
    aligned,
    as_array,
    at,
    copy_scaled,
    parallel,
    share,
    workers,
)
from strop.kernels.cpu.tile import COLUMNS, ROWS, multiply_noted_strip, multiply_strip
from strop.kernels.reference import Adapted, Factor, Matrix

# A block of the input and of the sums stays in the L2 cache while the weights stream past.
BLOCK_ROWS, BLOCK_DEPTH, BLOCK_PANELS = 24 * ROWS, 576, 8


class Panels(NamedTuple):
    values: Array  # [panels, depth, COLUMNS]
    notes: Array  # [panels, 2 * slices, COLUMNS], for integers


class PanelMatrix(Matrix):
    """A weight cut into panels of `COLUMNS` outputs, and along its depth into slices.

    fp32 products are exact fp32. Their weights are still stored as bf16 if that loses nothing, as
    with most checkpoints, so that decoding reads half the memory.

    bf16 products are done in int16, which keeps more of a typical value's bits than bf16 has.
    """

    finest_dtype = torch.float32

    def __init__(self, weight: Tensor, int8: bool = False) -> None:
        self.outputs, depth = weight.shape
        self._formats = None  # of the weights and of the inputs
        if int8 or weight.dtype is torch.bfloat16:
            self._formats = (BYTE_WEIGHTS, BYTE_INPUTS) if int8 else (SHORTS, SHORTS)
            self._slices = self._formats[0].slices(depth)
            self._bounds = self._slices // self._formats[0].per_word
        else:
            self._bounds = np.linspace(0, depth, -(-depth // BLOCK_DEPTH) + 1, dtype=np.int64)
            weight = weight.bfloat16() if _holds_bfloat16_values(weight) else weight
        self.panels = self._pack(weight)

    def __call__(self, x: Tensor) -> Tensor:
        out = empty_like(x, len(x), self.outputs)
        _multiply(as_array(out), *self._input(x), *self.panels, *_NO_LOW_RANK, workers())
        return out

    def adapted(self, first: Factor, second: Factor) -> Adapted:
        narrow, wide = self._pack(first.weight), _panels_of(as_array(_by_rows(second.weight)))
        spans = _spans(second)

        def multiply(x: Tensor) -> tuple[Tensor, Tensor]:
            inputs, out = self._input(x), empty_like(x, len(x), self.outputs)
            low = np.empty((len(x), len(first.weight)), np.float32)
            _multiply(low, *inputs, *narrow, *_NO_LOW_RANK, workers())
            _multiply(as_array(out), *inputs, *self.panels, low, wide, spans, workers())
            return out, torch.from_numpy(low)

        return multiply

    def _input(self, x: Tensor) -> tuple[Array, Array, Array]:
        x = _by_rows(x)
        if self._formats:
            return *rounded(x, self._formats[1], self._slices), self._bounds
        return as_array(x), _NO_NOTES, self._bounds

    def _pack(self, weight: Tensor) -> Panels:
        weight = _by_rows(weight)
        if not self._formats:
            return Panels(_panels_of(as_array(weight)), _NO_NOTES)
        words, notes = rounded(weight, self._formats[0], self._slices)
        return Panels(_panels_of(words), _panels_of(notes.reshape(len(notes), -1)))


_NO_NOTES = np.zeros((0, 0, 0), np.float32)
_NO_LOW_RANK = np.zeros((0, 0), np.float32), _NO_NOTES, np.zeros((0, 2), np.int64)


def _holds_bfloat16_values(weight: Tensor) -> bool:
    return all(torch.equal(part.bfloat16().float(), part) for part in weight.split(1024))


def _by_rows(x: Tensor) -> Tensor:
    """`contiguous`, which in torch is slow for a transposed matrix."""
    if x.is_contiguous() or not x.T.is_contiguous():
        return x
    rows = empty_like(x)
    _transpose(as_array(rows), as_array(x.T))
    return rows


@parallel
def _transpose(target: Array, source: Array) -> None:
    (height, width), side = target.shape, 32
    for band in prange(-(-height // side)):
        top = np.int64(band) * side
        for left in range(0, width, side):
            for row in range(top, min(top + side, height)):
                for column in range(left, min(left + side, width)):
                    target[np.uint64(row), np.uint64(column)] = at(source, row)[column * height]


def _panels_of(rows: Array) -> Array:
    panels = aligned((-(-len(rows) // COLUMNS), rows.shape[1], COLUMNS), rows.dtype)
    bits = f"u{rows.itemsize}"
    _fill_panels(panels.view(bits), rows.view(bits))
    return panels


@parallel
def _fill_panels(panels: Array, rows: Array) -> None:
    for panel in prange(len(panels)):
        first, depth = np.int64(panel) * COLUMNS, rows.shape[1]
        for begin in range(0, depth, 64):  # or a deep panel would leave the cache between columns
            for column in range(COLUMNS):
                for i in range(np.uint64(begin), np.uint64(min(begin + 64, depth))):
                    row = first + column
                    panels[panel, i, column] = rows[row, i] if row < len(rows) else 0


def _spans(factor: Factor) -> Array:
    """For each panel, the part of the depth that can be non-zero."""
    outputs, depth = factor.weight.shape
    if factor.pattern is None:
        return np.tile(np.array([0, depth]), (-(-outputs // COLUMNS), 1))
    used = np.logical_or.reduceat(factor.pattern.numpy(), np.arange(0, outputs, COLUMNS))
    return np.stack([used.argmax(1), depth - used[:, ::-1].argmax(1)], axis=1)


@parallel
def _multiply(
    out: Array, x: Array, x_notes: Array, bounds: Array, values: Array, notes: Array,
    low: Array, low_values: Array, low_spans: Array, workers: int,
) -> None:  # fmt: skip
    (rows, depth), outputs = x.shape, out.shape[1]
    panels, rank, stride = len(values), low.shape[1], BLOCK_PANELS * COLUMNS + 16
    blocks, slices = -(-rows // BLOCK_ROWS), len(bounds) - 1
    # With few rows all of x stays in the cache, and the weights are best read in their order.
    together = 1 if rows * depth <= BLOCK_ROWS * BLOCK_DEPTH else BLOCK_PANELS
    for worker in prange(workers):
        sums = np.empty(min(rows, BLOCK_ROWS) * stride, np.float32)
        task, last_task = share(blocks * panels, workers, np.int64(worker))
        while task < last_task:
            top, bottom = share(rows, blocks, task // panels)
            first = task % panels
            count = min(together, panels - first, last_task - task)
            task += count
            for part in range(slices):
                begin, end = bounds[part], bounds[part + 1]
                for panel in range(first, first + count):
                    following = (panel + 1) * depth + begin
                    if panel + 1 == first + count:
                        following = (first if end < depth else panel) * depth + end
                    multiply_noted_strip(
                        at(sums, (panel - first) * COLUMNS), stride,
                        at(x, top * depth + begin), depth, 1,
                        at(values, (panel * depth + begin) * COLUMNS), COLUMNS,
                        bottom - top, end - begin, part > 0, at(values, following * COLUMNS),
                        at(x_notes, (top * slices + part) * 2), 2 * slices,
                        at(notes, (panel * slices + part) * 2 * COLUMNS),
                    )  # fmt: skip
            for panel in range(first, first + count if rank else 0):
                start = low_spans[panel, 0]
                wide = at(low_values, (panel * rank + start) * COLUMNS)
                multiply_strip(
                    at(sums, (panel - first) * COLUMNS), stride,
                    at(low, top * rank + start), rank, 1, wide, COLUMNS,
                    bottom - top, low_spans[panel, 1] - start, True, at(wide, rank * COLUMNS),
                )  # fmt: skip
            columns = min(count * COLUMNS, outputs - first * COLUMNS)
            for row in range(top, bottom):
                target = at(out, row * outputs + first * COLUMNS)
                if columns == COLUMNS:  # a known length needs no loop
                    copy_scaled(target, at(sums, (row - top) * stride), COLUMNS, ONE)
                else:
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
        begin, end = share(width // COLUMNS, workers, np.int64(worker))
        for row in range(0, rows, step):
            a, depth = at(narrow, row * rank), min(step, rows - row)
            for column in range(begin * COLUMNS, end * COLUMNS, COLUMNS):
                b = at(wide, row * stride + first + column)
                multiply_strip(at(out, column), width, a, 1, rank, b, stride, rank, depth, True, b)
