"""The steps that tree attention and paged attention share. Scores are logarithms to base 2."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.constexpr_function
def padded(size: int) -> int:
    """A head's size as the side of a matrix product."""
    return max(1 << (size - 1).bit_length(), 16)


@triton.jit
def load_heads(
    tensor: tl.tensor, heads: tl.tensor, wanted: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    """Rows of a tensor seen as [all heads of all tokens, SIZE], with zeros where not `wanted`."""
    i = tl.arange(0, padded(SIZE))[None, :]
    return tl.load(tensor + heads[:, None].to(tl.int64) * SIZE + i, wanted[:, None] & (i < SIZE), 0)


@triton.jit
def store_heads(
    tensor: tl.tensor, heads: tl.tensor, wanted: tl.tensor, values: tl.tensor, SIZE: tl.constexpr
) -> None:
    i = tl.arange(0, padded(SIZE))[None, :]
    tl.store(tensor + heads[:, None].to(tl.int64) * SIZE + i, values, wanted[:, None] & (i < SIZE))


@triton.jit
def add_product(sums: tl.tensor, weights: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return tl.dot(weights.to(rows.dtype), rows, sums, input_precision="ieee")


@triton.jit
def scores_of(
    rows: tl.tensor, columns: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr
) -> tl.tensor:
    products = tl.dot(rows, columns, input_precision="ieee")
    if SOFTCAP > 0:
        return (2 * tl.sigmoid(products * (2 * scale / SOFTCAP)) - 1) * (SOFTCAP * LOG2_E)  # tanh
    else:  # noqa: RET505  (Triton compiles what follows a return)
        return products * (scale * LOG2_E)


@triton.jit
def start_mixing(ROWS: tl.constexpr, SIZE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """For each query: its values' weighted sum, its highest score and its weights' sum."""
    top = tl.full((ROWS,), float("-inf"), tl.float32)
    return tl.zeros((ROWS, padded(SIZE)), tl.float32), top, tl.zeros((ROWS,), tl.float32)


@triton.jit
def mix_in(
    mixed: tl.tensor, top: tl.tensor, total: tl.tensor, scores: tl.tensor, values: tl.tensor
) -> tuple[tl.tensor, ...]:
    """One step of an online softmax."""
    higher = tl.maximum(top, tl.max(scores, 1))
    shift = tl.where(higher == float("-inf"), 0.0, higher)  # for a query that has seen no key yet
    weights, fade = tl.exp2(scores - shift[:, None]), tl.exp2(top - shift)
    mixed = add_product(mixed * fade[:, None], weights, values)
    return mixed, higher, total * fade + tl.sum(weights, 1)


@triton.jit
def finish_mixing(mixed: tl.tensor, top: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, ...]:
    """The outputs, and the logarithms of the softmax's denominators."""
    total = tl.where(total == 0, 1.0, total)
    return mixed / total[:, None], top + tl.log2(total)
