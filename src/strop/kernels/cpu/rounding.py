"""Rows as integers, with a scale for each slice, which x86 multiplies faster than floats."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.extending import intrinsic
from torch import Tensor

from strop.kernels.cpu.scalars import (
    ONE,
    ZERO,
    Array,
    Pointer,
    aligned,
    as_array,
    at,
    bits_float,
    copy_scaled,
    float_bits,
    keep_alive,
    parallel_rows,
    serial,
    share,
    store,
    workers,
)
from strop.kernels.cpu.tile import MULTIPLIES_BYTES, USES_WINOGRAD

SPREAD = 64  # values that one Hadamard transform mixes


class Format(NamedTuple):
    """How one side of a product is rounded."""

    integer: type[np.integer]
    word: type[np.integer]  # the integers that the tile loop multiplies at once, as it knows them
    largest: int
    longest_slice: int
    spreads: bool = False  # outliers over their neighbours. On both sides, that keeps the product.

    @property
    def per_word(self) -> int:
        return np.dtype(self.word).itemsize // np.dtype(self.integer).itemsize

    def slices(self, width: int) -> Array:
        """Where each starts, and the last one ends. They are nearly equal."""
        grain = SPREAD if self.spreads else 4
        grains, count = -(-width // grain), -(-width // self.longest_slice)
        return np.arange(count + 1) * grains // count * grain


# Two int16 vectors of this length have a dot product that fits int32 (Cauchy-Schwarz).
LONGEST_VECTOR = 32700
SHORTS = Format(np.int16, np.int32, 2**14 - 1, 1152)  # so that the sum of two fits too
if MULTIPLIES_BYTES:
    BYTE_WEIGHTS = Format(np.int8, np.uint32, 127, 256, spreads=True)
    BYTE_INPUTS = BYTE_WEIGHTS._replace(integer=np.uint8)
else:  # weights are widened as they are read
    BYTE_WEIGHTS = Format(np.int8, np.int16, 127, 1152, spreads=True)
    BYTE_INPUTS = SHORTS._replace(spreads=True)


def rounded(x: Tensor, how: Format, slices: Array) -> tuple[Array, Array]:
    """[rows, words], and [rows, slices, 2] with each slice's scale and excess.

    The excess is an int32: what the tile loop's sums will have too much because of this slice.
    """
    integers = aligned((len(x), int(slices[-1])), how.integer)
    notes = np.empty((len(x), len(slices) - 1, 2), np.float32)
    # Unsigned inputs are 128 too high, which the weights' excess takes off again.
    shift, sum_factor = 128 * (how.integer is np.uint8), 128 * (how.per_word == 4)
    settings = how.largest, how.spreads, shift, sum_factor - shift, USES_WINOGRAD and how is SHORTS
    _round(integers, notes, as_array(x), slices, *settings, workers())
    return integers.view(how.word), notes


@intrinsic
def _hadamard(_: Any, values: Any) -> Any:
    """Transforms `SPREAD` values in place. Their length stays."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        floats, places = (ir.VectorType(kind, SPREAD) for kind in (ir.FloatType(), ir.IntType(32)))
        pointer = builder.bitcast(arguments[0], floats.as_pointer())
        mixed = builder.fmul(builder.load(pointer, align=4), floats([SPREAD**-0.5] * SPREAD))
        for bit in (1 << shift for shift in range(SPREAD.bit_length() - 1)):
            partners = builder.shuffle_vector(
                mixed, mixed, places([i ^ bit for i in range(SPREAD)])
            )
            signs = floats([-1.0 if i & bit else 1.0 for i in range(SPREAD)])
            mixed = builder.fadd(
                partners, builder.fmul(mixed, signs, flags=["contract"]), flags=["contract"]
            )
        builder.store(mixed, pointer, align=4)

    return types.void(values), emit


@serial
def _scale_of(values: Pointer, count: int, largest: int) -> Any:
    """NaN if a value is not finite."""
    bits, squares = np.int32(0), ZERO
    for i in range(count):
        bits = max(bits, np.int32(float_bits(values[i]) & np.uint32(0x7FFFFFFF)))
    top = bits_float(np.uint32(bits))
    if top < 1e-33:
        return ZERO
    inverse = ONE / top  # or the squares of tiny gradients would vanish
    for i in range(count):
        share = values[i] * inverse
        squares += share * share
    by_length = np.sqrt(squares) / np.float32(LONGEST_VECTOR)
    return top * max(by_length, ONE / np.float32(largest))


@serial
def _store_rounded(target: Pointer, values: Pointer, count: int, factor: Any, shift: int) -> None:
    magic = np.float32(3 * 2**22 + shift)  # added to it, a number is rounded into the last bits
    for i in range(count):
        target[i] = float_bits(values[i] * factor + magic)


@serial
def _excess(integers: Pointer, count: int, sum_factor: int, is_winograd: bool) -> Any:
    total = np.int32(0)
    for four in range(count // 4 if is_winograd else 0):
        a, b, c, d = (
            np.int32(integers[4 * four]), np.int32(integers[4 * four + 1]),
            np.int32(integers[4 * four + 2]), np.int32(integers[4 * four + 3]),
        )  # fmt: skip
        total = np.int32(total + np.int32(a * c + b * d))
    for i in range(count if sum_factor else 0):
        total = np.int32(total + np.int32(integers[i]))
    return bits_float(np.uint32(total * max(sum_factor, 1)))


@parallel_rows
def _round(
    integers: Array, notes: Array, x: Array, slices: Array,
    largest: int, spreads: bool, shift: int, sum_factor: int, is_winograd: bool, workers: int,
) -> None:  # fmt: skip
    (rows, padded), width, parts = integers.shape, x.shape[1], notes.shape[1]
    for worker in prange(workers):
        line = np.empty(padded, np.float32)
        for row in range(*share(rows, workers, np.int64(worker))):
            copy_scaled(at(line, 0), at(x, row * width), width, ONE)
            for i in range(width, padded):
                line[i] = 0
            for start in range(0, padded if spreads else 0, SPREAD):
                _hadamard(at(line, start))
            for part in range(parts):
                values, count = at(line, slices[part]), slices[part + 1] - slices[part]
                target = at(integers, row * padded + slices[part])
                scale, note = _scale_of(values, count, largest), at(notes, (row * parts + part) * 2)
                _store_rounded(target, values, count, ONE / scale if scale > 0 else ZERO, shift)
                store(note, 0, scale)
                store(note, 1, _excess(target, count, sum_factor, is_winograd))
        keep_alive(line)
