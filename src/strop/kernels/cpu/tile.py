"""The inner loop under every CPU matrix product and attention kernel.

It keeps a tile of up to `ROWS` x `COLUMNS` sums in vector registers. LLVM does not find that from
plain loops, so the loop is written as vector IR.

B's element type selects the arithmetic: float32, bf16 (as uint16), pairs of int16 (as int32),
pairs of int8 (as int16), or four int8 (as uint32). Beside a bf16 B, A is float32, or bf16 with a
step of 1 where the processor `MULTIPLIES_BFLOAT16`.
"""

from collections.abc import Iterable
from functools import partial
from itertools import chain
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from strop.kernels.cpu.scalars import BFLOAT, FEATURES, Pointer, at, emit_prefetch, serial

LANES = 16 if "+avx512f" in FEATURES else 8
ROWS = 6  # 12 sums, 2 operands and a broadcast fit AVX2's 16 registers
COLUMNS = 2 * LANES

MULTIPLIES_BYTES = "+avx512vnni" in FEATURES
# AMD's cores have twice as many vector adders as multipliers. Winograd's inner product uses them:
# a*b + c*d = (a + d) * (c + b) - a*c - b*d, where a*c is known for a row and b*d for a column.
USES_WINOGRAD = MULTIPLIES_BYTES and "+sse4a" in FEATURES
# Intel's cores have that instruction too, but it is no quicker there than fp32.
MULTIPLIES_BFLOAT16 = "+avx512bf16" in FEATURES and "+sse4a" in FEATURES

_INTEGERS = types.int32, types.int16, types.uint32
_INT = ir.IntType(32)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_INT, LANES)
_SHORTS = ir.VectorType(ir.IntType(16), COLUMNS)


def _halves(builder: Any, pointer: Any, kind: Any) -> list[Any]:
    """Pointers to the two vectors that make up `COLUMNS` values."""
    return [builder.gep(builder.bitcast(pointer, kind.as_pointer()), [_INT(i)]) for i in (0, 1)]


def _moved(builder: Any, pointer: Any, stride: Any, count: Any) -> Any:
    return builder.gep(pointer, [builder.mul(stride, count)])


def _load_as(builder: Any, pointer: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=2, typ=kind)


def _spread(builder: Any, scalar: Any) -> Any:
    blank = ir.VectorType(scalar.type, LANES)(None)
    return builder.shuffle_vector(
        builder.insert_element(blank, scalar, _INT(0)), blank, _INTS(None)
    )


def _broadcast(builder: Any, pointer: Any) -> Any:
    return _spread(builder, builder.load(pointer))


def _in_order(builder: Any, vectors: list[Any], *columns: Iterable[int]) -> list[Any]:
    """Two vectors that hold these columns, as the two halves of a row."""
    order = list(map([*chain(*columns)].index, range(COLUMNS)))
    return [builder.shuffle_vector(*vectors, _INTS(o)) for o in (order[:LANES], order[LANES:])]


def _load_row(builder: Any, pointer: Any, element: Any) -> list[Any]:
    """`COLUMNS` values as two vectors: the halves, or for bf16 the even and the odd columns."""
    kind = _FLOATS if element == types.float32 else _INTS
    if element == types.int16:
        narrow, wide = (ir.VectorType(ir.IntType(bits), COLUMNS) for bits in (8, 16))
        halves = (builder.load(half, align=2) for half in _halves(builder, pointer, narrow))
        return [builder.bitcast(builder.sext(half, wide), _INTS) for half in halves]
    if element != types.uint16:
        return [builder.load(half, align=4) for half in _halves(builder, pointer, kind)]
    pairs = builder.load(_halves(builder, pointer, kind)[0], align=2)
    even = builder.shl(pairs, _INTS([16] * LANES))
    odd = builder.and_(pairs, _INTS([-0x10000] * LANES))
    return [builder.bitcast(even, _FLOATS), builder.bitcast(odd, _FLOATS)]


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _add_shorts(builder: Any, first: Any, second: Any) -> Any:
    total = builder.add(*(builder.bitcast(pairs, _SHORTS) for pairs in (first, second)))
    return builder.bitcast(total, _INTS)


def _multiply_add(builder: Any, element: Any, first: Any, second: Any, total: Any) -> Any:
    if total.type == _FLOATS:
        return _call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, first, second, total)
    if MULTIPLIES_BYTES:
        name = "vpdpbusd" if element == types.uint32 else "vpdpwssd"
        return _call(builder, f"llvm.x86.avx512.{name}.512", _INTS, total, first, second)
    # LLVM turns all this into one `vpmaddwd`, which does two multiplications per lane.
    wide = ir.VectorType(_INT, COLUMNS)
    products = builder.mul(
        *(builder.sext(builder.bitcast(v, _SHORTS), wide) for v in (first, second))
    )
    picks = (_INTS(list(range(start, COLUMNS, 2))) for start in (0, 1))
    return builder.add(
        total, builder.add(*(builder.shuffle_vector(products, products, p) for p in picks))
    )


def _store_row(builder: Any, pointer: Any, sums: list[Any], add: Any) -> None:
    pairs = list(zip(_halves(builder, pointer, _FLOATS), sums, strict=True))
    with builder.if_else(add) as (adding, replacing):
        with adding:
            for target, total in pairs:
                builder.store(builder.fadd(builder.load(target, align=4), total), target, align=4)
        with replacing:
            for target, total in pairs:
                builder.store(total, target, align=4)


def _to_floats(builder: Any, totals: list[Any], row_note: Any, column_notes: Any) -> list[Any]:
    """A note is a scale and an excess: side by side for a row, and as two rows for the columns."""
    row_scale, row_excess = (_broadcast(builder, builder.gep(row_note, [_INT(i)])) for i in (0, 1))
    scales, excesses = (
        _load_row(builder, builder.gep(column_notes, [_INT(i)]), types.float32)
        for i in (0, COLUMNS)
    )
    floats = []
    for total, scale, excess in zip(totals, scales, excesses, strict=True):
        exact = builder.sub(
            total, builder.add(*(builder.bitcast(v, _INTS) for v in (row_excess, excess)))
        )
        floats.append(builder.fmul(builder.fmul(builder.sitofp(exact, _FLOATS), scale), row_scale))
    return floats


def _emit_tile(builder: Any, rows: int, element: Any, arguments: list[Any]) -> None:
    c, c_row, a, a_row, a_step, b, b_step, _, depth, add = arguments[:10]
    row_notes, notes_row, column_notes, ahead, ahead_step = arguments[10:]
    size, moved = depth.type, partial(_moved, builder)
    zeros = (_INTS if element in _INTEGERS else _FLOATS)(None)
    sums = [[cgutils.alloca_once_value(builder, zeros) for _ in (0, 1)] for _ in range(rows)]
    at_once = 2 if USES_WINOGRAD and element == types.int32 else 1
    with cgutils.for_range_slice(builder, size(0), depth, size(at_once)) as (first, _):
        steps = [builder.add(first, size(i)) for i in range(at_once)]
        for step in steps:
            emit_prefetch(builder, moved(ahead, ahead_step, step))
        operands = [_load_row(builder, moved(b, b_step, step), element) for step in steps]
        for row in range(rows):
            line = moved(a, a_row, size(row))
            spread = [_broadcast(builder, moved(line, a_step, step)) for step in steps]
            for total, *halves in zip(sums[row], *operands, strict=True):
                x, y = spread[0], halves[0]
                if at_once == 2:
                    x, y = _add_shorts(builder, x, halves[1]), _add_shorts(builder, spread[1], y)
                builder.store(_multiply_add(builder, element, x, y, builder.load(total)), total)
    for row in range(rows):
        totals = [builder.load(total) for total in sums[row]]
        if element == types.uint16:
            totals = _in_order(builder, totals, range(0, COLUMNS, 2), range(1, COLUMNS, 2))
        elif element in _INTEGERS:
            totals = _to_floats(
                builder, totals, moved(row_notes, notes_row, size(row)), column_notes
            )
        _store_row(builder, moved(c, c_row, size(row)), totals, add)


def _emit_bfloat16_tile(builder: Any, rows: int, arguments: list[Any]) -> None:
    """One instruction takes two steps of the depth, so two rows of B are interleaved for it."""
    c, c_row, a, a_row, _, b, b_step, _, depth, add = arguments[:10]
    (ahead, ahead_step), size, moved = arguments[13:], depth.type, partial(_moved, builder)
    bfloats = ir.VectorType(BFLOAT, COLUMNS)
    # The columns of each vector, in the order that x86 interleaves in one instruction.
    columns = [[i for i in range(COLUMNS) if i // 4 % 2 == half] for half in (0, 1)]
    sums = [
        [cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in (0, 1)] for _ in range(rows)
    ]

    def take(first: Any, count: int) -> None:
        lines = [_SHORTS(None), _SHORTS(None)]
        for index in range(count):
            step = builder.add(first, size(index))
            emit_prefetch(builder, moved(ahead, ahead_step, step))
            lines[index] = _load_as(builder, moved(b, b_step, step), _SHORTS)
        orders = ([i + line * COLUMNS for i in some for line in (0, 1)] for some in columns)
        halves = [builder.shuffle_vector(*lines, ir.VectorType(_INT, COLUMNS)(o)) for o in orders]
        for row in range(rows):
            place = builder.gep(moved(a, a_row, size(row)), [first])
            pair = builder.zext(_load_as(builder, place, ir.IntType(16 * count)), _INT)
            for total, half in zip(sums[row], halves, strict=True):
                factors = (builder.bitcast(v, bfloats) for v in (half, _spread(builder, pair)))
                name = "llvm.x86.avx512bf16.dpbf16ps.512"
                builder.store(_call(builder, name, _FLOATS, builder.load(total), *factors), total)

    even_depth = builder.and_(depth, size(-2))
    with cgutils.for_range_slice(builder, size(0), even_depth, size(2)) as (first, _):
        take(first, 2)
    with builder.if_then(builder.icmp_signed("<", even_depth, depth)):
        take(even_depth, 1)
    for row in range(rows):
        totals = _in_order(builder, [builder.load(total) for total in sums[row]], *columns)
        _store_row(builder, moved(c, c_row, size(row)), totals, add)


@intrinsic
def _tile(
    _: Any, c: Any, c_row: Any, a: Any, a_row: Any, a_step: Any, b: Any, b_step: Any,
    rows: Any, depth: Any, add: Any, row_notes: Any, notes_row: Any, column_notes: Any,
    ahead: Any, ahead_step: Any,
) -> Any:  # fmt: skip
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        done = builder.append_basic_block("done")
        by_rows = builder.switch(arguments[7], done)
        for count in range(1, ROWS + 1):
            block = builder.append_basic_block(f"rows{count}")
            by_rows.add_case(count, block)
            builder.position_at_end(block)
            if a.dtype == types.uint16:
                _emit_bfloat16_tile(builder, count, arguments)
            else:
                _emit_tile(builder, count, b.dtype, arguments)
            builder.branch(done)
        builder.position_at_end(done)

    size, flag = types.intp, types.boolean
    return types.void(c, size, a, size, size, b, size, size, size, flag, c, size, c, b, size), emit


@serial
def multiply_noted_strip(
    c: Pointer, c_row: int, a: Pointer, a_row: int, a_step: int, b: Pointer, b_step: int,
    rows: int, depth: int, add: bool, next_b: Pointer,
    row_notes: Pointer, notes_row: int, column_notes: Pointer,
) -> None:  # fmt: skip
    """`multiply_strip`, where sums of integers become floats through a note per row and column."""
    tiles = (rows + ROWS - 1) // ROWS
    row, pace = 0, (b_step + tiles - 1) // tiles
    for tile in range(tiles):
        count = (rows - row) // (tiles - tile)  # even tiles: a short one would starve the FMA units
        _tile(
            at(c, row * c_row), c_row, at(a, row * a_row), a_row, a_step, b, b_step, count, depth,
            add, at(row_notes, row * notes_row), notes_row, column_notes,
            at(next_b, tile * pace * depth), pace,
        )  # fmt: skip
        row += count


@serial
def multiply_strip(
    c: Pointer, c_row: int, a: Pointer, a_row: int, a_step: int,
    b: Pointer, b_step: int, rows: int, depth: int, add: bool, next_b: Pointer,
) -> None:  # fmt: skip
    """C[rows, COLUMNS] = A[rows, depth] @ B[depth, COLUMNS], added to C if `add`.

    `*_row` and `*_step` are strides between rows and along the depth. A may thus be transposed.
    Meanwhile the next B is fetched from memory.
    """
    multiply_noted_strip(c, c_row, a, a_row, a_step, b, b_step, rows, depth, add, next_b, c, 0, c)
