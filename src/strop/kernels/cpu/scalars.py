"""What the Numba kernels are written in: pointers, bf16 loads and stores, and a vectorizable exp.

Inner loops use pointers, because array indexing checks for negative indices and counts references,
and either keeps LLVM from vectorizing. bf16 travels as uint16, which NumPy and Numba know.
"""

import math
import multiprocessing
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any, cast

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, overload
from torch import Tensor

from strop.kernels.buffers import RECORDED_CALLS, empty

Array = np.ndarray
Pointer = Any

_TARGET = numba.config.CPU_FEATURES or get_host_cpu_features()  # type: ignore[attr-defined]
FEATURES = frozenset(_TARGET.split(","))

# OpenMP shares torch's worker threads. A second pool would fight them for the cores.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]  # type: ignore[attr-defined]

# Sums may be reordered, but NaN and infinity keep their meaning: a bad step must stay visible.
# With `nsz` or `arcp`, each pass of LLVM could reorder them again. A kernel from the cache has had
# more passes than a fresh one, so a resumed run would round otherwise.
_SETTINGS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract"},
    "error_model": "numpy",
    "cache": True,
    "nogil": True,
}
ZERO, ONE, MINUS_INFINITY = np.float32(0), np.float32(1), np.float32("-inf")


_SOURCES = sorted([*Path(__file__).parent.glob("*.py"), Path(__file__).parents[1] / "layouts.py"])
_SOURCE_DIGEST = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES))


def _compiled[Function: Callable[..., Any]](function: Function, **settings: Any) -> Function:
    # Numba's cache watches only a function's own file, but kernels inline code from other files.
    function.__qualname__ += f"_{_SOURCE_DIGEST:x}"
    return cast(Function, numba.njit(**_SETTINGS, **settings)(function))


def serial[Function: Callable[..., Any]](function: Function) -> Function:
    return _compiled(function)


def parallel(function: Callable[..., None]) -> Callable[..., None]:
    """Inside, write to pointers with `store`: Numba removes `pointer[i] = x` as dead code."""
    # Only `prange` is wanted. Numba's other rewrites cost compile time and gain nothing here.
    rewrites = ("comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil")
    only_prange = dict.fromkeys((*rewrites, "fusion"), False)
    return partial(_launch, _compiled(function, parallel=only_prange))


def parallel_rows(function: Callable[..., None]) -> Callable[..., None]:
    """For little work on each row of the first argument. One row is not worth the threads."""
    twin = FunctionType(function.__code__, function.__globals__)
    twin.__qualname__ += "_alone"
    alone, together = partial(_launch, _compiled(twin)), parallel(function)
    return lambda first, *others: (alone if len(first) == 1 else together)(first, *others)


def _launch(kernel: Callable[..., None], *arguments: Any) -> None:
    if (calls := RECORDED_CALLS.get()) is not None:
        calls.append(partial(kernel, *arguments))
    kernel(*arguments)


def workers() -> int:
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined, no-any-return]


def use_torchs_thread_count() -> None:
    """Numba would take every logical processor, and would make torch do so too."""
    threads, method = torch.get_num_threads(), multiprocessing.get_start_method(allow_none=True)
    # With the default method, Numba makes a lock that needs a process to watch it.
    multiprocessing.set_start_method("spawn", force=True)
    numba.set_num_threads(workers())
    multiprocessing.set_start_method(method, force=True)
    torch.set_num_threads(threads)


def aligned(shape: tuple[int, ...], dtype: Any) -> Array:
    """Empty, and on a cache line, so that no vector straddles two. NumPy does not see to that."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return empty([size], torch.uint8, torch.device("cpu")).numpy().view(dtype).reshape(shape)


def as_array(tensor: Tensor) -> Array:
    """The tensor's memory as an array, or a copy if it is not contiguous. Needs autograd off."""
    tensor = tensor.contiguous()
    return (tensor.view(torch.uint16) if tensor.dtype is torch.bfloat16 else tensor).numpy()


@intrinsic
def at(_: Any, memory: Any, offset: Any) -> Any:
    """A pointer to element `offset` of a contiguous array, or `offset` past a pointer."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = arguments[0]
        if isinstance(memory, types.Array):
            start = context.make_array(memory)(context, builder, start).data
        return builder.gep(start, [arguments[1]])

    return types.CPointer(memory.dtype)(memory, types.intp), emit


@intrinsic
def keep_alive(_: Any, array: Any) -> Any:
    """Numba frees an array after its last use, whatever pointers into it are still in use."""
    return types.void(array), lambda *_: None


def emit_prefetch(builder: Any, pointer: Any) -> None:
    """For reading, into the L2 cache. Any address will do."""
    address, integer = builder.bitcast(pointer, ir.IntType(8).as_pointer()), ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [address.type, *[integer] * 3])
    function = builder.module.declare_intrinsic("llvm.prefetch.p0", (), kind)
    builder.call(function, [address, integer(0), integer(2), integer(1)])


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    return types.void(pointer), lambda _, builder, __, given: emit_prefetch(builder, given[0])


@intrinsic
def float_bits(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.IntType(32))

    return types.uint32(types.float32), emit


@intrinsic
def bits_float(_: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.FloatType())

    return types.float32(types.uint32), emit


class BrainFloat(ir.Type):  # type: ignore[misc]
    """LLVM's bf16, for which llvmlite has no class."""

    def _to_string(self) -> str:
        return "bfloat"


BFLOAT = BrainFloat()


@intrinsic
def _bfloat16_bits(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(builder.fptrunc(arguments[0], BFLOAT), ir.IntType(16))

    return types.uint16(types.float32), emit


@intrinsic
def _larger(_: Any, first: Any, second: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType()] * 2)
        function = builder.module.declare_intrinsic("llvm.maxnum", [ir.FloatType()], kind)
        return builder.call(function, arguments, fastmath=("nnan", "nsz"))

    return types.float32(types.float32, types.float32), emit


def load(pointer: Pointer, index: int) -> Any:
    """`pointer[index]` as float32."""
    raise NotImplementedError("only callable from compiled code")


def store(pointer: Pointer, index: int, value: Any) -> None:
    """`pointer[index] = value`, rounding to nearest even for bf16."""
    raise NotImplementedError("only callable from compiled code")


@overload(load)
def _load(pointer, index):  # type: ignore[no-untyped-def]
    if pointer.dtype == types.float32:
        return lambda pointer, index: pointer[index]
    return lambda pointer, index: bits_float(np.uint32(pointer[index]) << np.uint32(16))


@overload(store)
def _store(pointer, index, value):  # type: ignore[no-untyped-def]
    def as_float32(pointer, index, value):  # type: ignore[no-untyped-def]
        pointer[index] = value

    def as_bfloat16(pointer, index, value):  # type: ignore[no-untyped-def]
        bits = float_bits(value)
        rounded = np.uint32(bits + np.uint32(0x7FFF) + ((bits >> np.uint32(16)) & np.uint32(1)))
        pointer[index] = rounded >> np.uint32(16) if value == value else np.uint32(0x7FC0)

    def by_one_instruction(pointer, index, value):  # type: ignore[no-untyped-def]
        pointer[index] = _bfloat16_bits(value)

    if pointer.dtype == types.float32:
        return as_float32
    return by_one_instruction if "+avx512bf16" in FEATURES else as_bfloat16


@numba.njit(fastmath={"contract"}, forceinline=True)  # reordering would undo the rounding trick
def exp(x: Any) -> Any:
    """e**x within 2 ulp, exactly 0 below -87, and saturating above 88."""
    f = np.float32
    bounded = f(88) if x > f(88) else x
    shifted = bounded * f(1.44269504) + f(12582912)  # adding 1.5 * 2**23 rounds to an integer
    power = shifted - f(12582912)
    r = bounded - power * f(0.693359375) + power * f(2.12194440e-4)
    series = f(1 / 120) + r * (f(1 / 720) + r * f(1 / 5040))
    series = ONE + r * (ONE + r * (f(1 / 2) + r * (f(1 / 6) + r * (f(1 / 24) + r * series))))
    result = series * bits_float((float_bits(shifted) + np.uint32(127)) << np.uint32(23))
    return ZERO if x < f(-87) else result


@serial
def share(total: int, parts: int, part: int | np.int64) -> tuple[int, int]:
    """The start and end of one of several nearly equal parts."""
    return int(total * part // parts), int(total * (part + 1) // parts)


@serial
def largest(values: Pointer, count: int) -> Any:
    top = MINUS_INFINITY
    for i in range(count):
        top = _larger(top, values[i])
    return top


@serial
def exponentiate(values: Pointer, count: int, shift: Any, scale: Any) -> Any:
    """Replaces each value by exp((value - shift) * scale), and returns their sum."""
    total = ZERO
    for i in range(count):
        values[i] = weight = exp((values[i] - shift) * scale)
        total += weight
    return total


@serial
def copy_scaled(target: Pointer, source: Pointer, count: int, scale: Any) -> None:
    for i in range(count):
        store(target, i, load(source, i) * scale)
