"""The one inner loop under every CPU matrix product and attention kernel.

It keeps a tile of up to `ROWS` x `COLUMNS` sums in vector registers. LLVM does not find that from
plain loops, so the loop is written as portable vector IR, which it lowers for any processor.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from strop.kernels.cpu.scalars import FEATURES, Pointer, at, serial

LANES = 16 if "+avx512f" in FEATURES else 8
ROWS = 6  # 12 sums, 2 operands and a broadcast fit AVX2's 16 registers
COLUMNS = 2 * LANES

_INT = ir.IntType(32)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_INT, LANES)


def _vector_pointer(builder: Any, pointer: Any, index: int, kind: Any = _FLOATS) -> Any:
    return builder.gep(builder.bitcast(pointer, kind.as_pointer()), [_INT(index)])


def _load_row(builder: Any, pointer: Any, bfloat16: bool) -> list[Any]:
    """`COLUMNS` values as two vectors: the halves, or for bf16 the even and the odd columns."""
    if not bfloat16:
        return [builder.load(_vector_pointer(builder, pointer, half), align=4) for half in (0, 1)]
    pairs = builder.load(_vector_pointer(builder, pointer, 0, _INTS), align=2)
    even = builder.shl(pairs, _INTS([16] * LANES))
    odd = builder.and_(pairs, _INTS([-0x10000] * LANES))
    return [builder.bitcast(even, _FLOATS), builder.bitcast(odd, _FLOATS)]


def _store_row(builder: Any, pointer: Any, sums: list[Any], bfloat16: bool, add: Any) -> None:
    if bfloat16:
        order = [column // 2 + column % 2 * LANES for column in range(COLUMNS)]
        sums = [builder.shuffle_vector(*sums, _INTS(o)) for o in (order[:LANES], order[LANES:])]
    targets = [_vector_pointer(builder, pointer, half) for half in (0, 1)]
    with builder.if_else(add) as (adding, replacing):
        with adding:
            for target, total in zip(targets, sums, strict=True):
                builder.store(builder.fadd(builder.load(target, align=4), total), target, align=4)
        with replacing:
            for target, total in zip(targets, sums, strict=True):
                builder.store(total, target, align=4)


def _emit_tile(builder: Any, rows: int, bfloat16: bool, arguments: list[Any]) -> None:
    c, c_row, a, a_row, a_step, b, b_step, _, depth, add = arguments
    multiply_add = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(_FLOATS, [_FLOATS] * 3), f"llvm.fmuladd.v{LANES}f32"
    )

    def moved(pointer: Any, stride: Any, count: Any) -> Any:
        return builder.gep(pointer, [builder.mul(stride, count)])

    zeros = _FLOATS([0.0] * LANES)
    sums = [[cgutils.alloca_once_value(builder, zeros) for _ in (0, 1)] for _ in range(rows)]
    with cgutils.for_range(builder, depth) as loop:
        operands = _load_row(builder, moved(b, b_step, loop.index), bfloat16)
        column = moved(a, a_step, loop.index)
        for row in range(rows):
            scalar = builder.load(moved(column, a_row, depth.type(row)))
            spread = builder.shuffle_vector(
                builder.insert_element(zeros, scalar, _INT(0)), zeros, _INTS([0] * LANES)
            )
            for total, operand in zip(sums[row], operands, strict=True):
                product = builder.call(multiply_add, [spread, operand, builder.load(total)])
                builder.store(product, total)
    for row in range(rows):
        totals = [builder.load(total) for total in sums[row]]
        _store_row(builder, moved(c, c_row, depth.type(row)), totals, bfloat16, add)


@intrinsic
def _tile(
    _: Any, c: Any, c_row: Any, a: Any, a_row: Any, a_step: Any,
    b: Any, b_step: Any, rows: Any, depth: Any, add: Any,
) -> Any:  # fmt: skip
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        done = builder.append_basic_block("done")
        by_rows = builder.switch(arguments[7], done)
        for count in range(1, ROWS + 1):
            block = builder.append_basic_block(f"rows{count}")
            by_rows.add_case(count, block)
            builder.position_at_end(block)
            _emit_tile(builder, count, b.dtype == types.uint16, arguments)
            builder.branch(done)
        builder.position_at_end(done)

    size = types.intp
    return types.void(c, size, a, size, size, b, size, size, size, types.boolean), emit


@serial
def multiply_strip(
    c: Pointer, c_row: int, a: Pointer, a_row: int, a_step: int,
    b: Pointer, b_step: int, rows: int, depth: int, add: bool,
) -> None:  # fmt: skip
    """C[rows, COLUMNS] = A[rows, depth] @ B[depth, COLUMNS], added to C if `add`.

    `*_row` and `*_step` are strides between rows and along the depth. A may thus be transposed.
    """
    tiles = (rows + ROWS - 1) // ROWS
    row = 0
    for tile in range(tiles):
        count = (rows - row) // (tiles - tile)  # even tiles: a short one would starve the FMA units
        c_tile, a_tile = at(c, row * c_row), at(a, row * a_row)
        _tile(c_tile, c_row, a_tile, a_row, a_step, b, b_step, count, depth, add)
        row += count
