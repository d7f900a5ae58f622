"""The steps that tree attention and paged attention share.

Both work on a block of query rows (some tokens x the heads that share one KV head) against a chunk
of pages at a time, so that the scores stay in the cache however long the context is.
"""

from typing import Any

import numpy as np
import torch

from strop.kernels.cpu.scalars import (
    ONE,
    ZERO,
    Array,
    Pointer,
    at,
    copy_scaled,
    exp,
    largest,
    serial,
    store,
)
from strop.kernels.cpu.tile import COLUMNS, MULTIPLIES_BFLOAT16, ROWS, multiply_strip
from strop.kernels.layouts import PAGE

BLOCK_ROWS, CHUNK_PAGES = 8 * ROWS, 16
STRIDE = (CHUNK_PAGES + 1) * PAGE  # of scores. At a power of two, rows would collide in the cache.
LOWEST = np.finfo(np.float32).min  # finite, since a chunk may have no key that a row sees


def operand_type(dtype: torch.dtype) -> np.dtype[Any]:
    """What queries and weights are multiplied as. Sums are always fp32."""
    return np.dtype(np.uint16 if MULTIPLIES_BFLOAT16 and dtype is torch.bfloat16 else np.float32)


@serial
def row_of(array: Array, token: int, head: int, group: int, row: int) -> Pointer:
    """In [tokens, heads, size], that row of a block which starts at `token`."""
    heads, size = array.shape[1:]
    return at(array, ((token + row // group) * heads + head * group + row % group) * size)


@serial
def gather_rows(block: Array, source: Array, token: int, count: int, head: int) -> None:
    """Copies one KV head's rows of `count` tokens from `source` into `block`."""
    group, width = block.shape[1:]
    for row in range(count * group):
        line = row_of(source, token, head, group, row)
        copy_scaled(at(block, row * width), line, source.shape[2], ONE)


@serial
def scatter_rows(
    target: Array, block: Array, token: int, count: int, head: int, divisors: Array
) -> None:
    """The inverse of `gather_rows`, with each row divided."""
    group, width = block.shape[1:]
    for row in range(count * group):
        line = row_of(target, token, head, group, row)
        copy_scaled(line, at(block, row * width), target.shape[2], ONE / divisors[row])


@serial
def _page_and_next(
    cache: Array, head: int, pages: Pointer, index: int, count: int
) -> tuple[Pointer, Pointer]:
    first, size = head * cache.shape[1], cache.shape[2] * cache.shape[3]
    following = pages[min(index + 1, count - 1)]
    return at(cache, (first + pages[index]) * size), at(cache, (first + following) * size)


@serial
def dot_pages(
    scores: Array, block: Array, rows: int, transposed: Array, head: int, pages: Pointer, count: int
) -> None:
    """scores = block @ keys.T, for `count` pages of keys stored as [heads, pages, size, PAGE]."""
    size = transposed.shape[2]
    queries, width = at(block, 0), block.shape[2]
    for index in range(count):
        page, following = _page_and_next(transposed, head, pages, index, count)
        for column in range(0, PAGE, COLUMNS):
            c, b, next_b = (
                at(scores, index * PAGE + column),
                at(page, column),
                at(following, column),
            )
            multiply_strip(c, STRIDE, queries, width, 1, b, PAGE, rows, size, False, next_b)


@serial
def mix_pages(
    block: Array, rows: int, weights: Array,
    values: Array, head: int, pages: Pointer, length: int, add: bool,
) -> None:  # fmt: skip
    """block = weights @ values, over `length` tokens stored as [heads, pages, PAGE, width]."""
    width, page_count = values.shape[3], (length + PAGE - 1) // PAGE
    for start in range(0, length, PAGE):
        page, following = _page_and_next(values, head, pages, start // PAGE, page_count)
        a, depth = at(weights, start), min(PAGE, length - start)
        for column in range(0, width, COLUMNS):
            c, b, next_b = at(block, column), at(page, column), at(following, column)
            multiply_strip(c, width, a, STRIDE, 1, b, width, rows, depth, add or start > 0, next_b)


@serial
def weigh_chunk(
    weights: Array, scores: Array, rows: int, count: int, scale: Any,
    mixed: Array, tops: Array, totals: Array, is_first: bool,
) -> None:  # fmt: skip
    """Softmax, less its division. What earlier chunks gave is scaled to a row's new top score."""
    width = mixed.shape[2]
    for row in range(rows):
        line, weighed = at(scores, row * STRIDE), at(weights, row * STRIDE)
        top, total = max(largest(line, count), LOWEST if is_first else tops[row]), ZERO
        for i in range(count):
            weight = exp((line[i] - top) * scale)
            store(weighed, i, weight)
            total += weight
        if not is_first:
            shrink, earlier = exp((tops[row] - top) * scale), at(mixed, row * width)
            total += totals[row] * shrink
            for i in range(width):
                earlier[i] *= shrink
        tops[row], totals[row] = top, total
