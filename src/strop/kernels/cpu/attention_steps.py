"""The steps that tree attention and paged attention share.

Both work on a block of query rows (some tokens x the heads that share one KV head) against a list
of pages, with that block's scores in a scratch buffer of `stride` columns.
"""

from typing import Any

import numpy as np

from strop.kernels.cpu.scalars import (
    ONE,
    Array,
    Pointer,
    at,
    copy_scaled,
    exponentiate,
    largest,
    serial,
)
from strop.kernels.cpu.tile import COLUMNS, ROWS, multiply_strip
from strop.kernels.layouts import PAGE

BLOCK_ROWS = 8 * ROWS


@serial
def score_buffer(rows: int, pages: int) -> tuple[Array, int]:
    stride = pages * PAGE + 16  # never a power of two, where rows would collide in the L1 cache
    return np.empty(rows * stride, np.float32), stride


@serial
def gather_rows(block: Array, source: Array, token: int, count: int, head: int, scale: Any) -> None:
    """Copies one KV head's rows of `count` tokens from `source` into `block`."""
    group, width = block.shape[1:]
    heads, size = source.shape[1:]
    for row in range(count * group):
        start = ((token + row // group) * heads + head * group + row % group) * size
        copy_scaled(at(block, row * width), at(source, start), size, scale)


@serial
def scatter_rows(
    target: Array, block: Array, token: int, count: int, head: int, scale: Any
) -> None:
    """The inverse of `gather_rows`."""
    group, width = block.shape[1:]
    heads, size = target.shape[1:]
    for row in range(count * group):
        start = ((token + row // group) * heads + head * group + row % group) * size
        copy_scaled(at(target, start), at(block, row * width), size, scale)


@serial
def _page_and_next(
    cache: Array, head: int, pages: Pointer, index: int, count: int
) -> tuple[Pointer, Pointer]:
    first, size = head * cache.shape[1], cache.shape[2] * cache.shape[3]
    following = pages[min(index + 1, count - 1)]
    return at(cache, (first + pages[index]) * size), at(cache, (first + following) * size)


@serial
def dot_pages(
    scores: Pointer, stride: int, block: Array, rows: int,
    transposed: Array, head: int, pages: Pointer, page_count: int,
) -> None:  # fmt: skip
    """scores = block @ keys.T, for keys stored as [heads, pages, size, PAGE]."""
    size = transposed.shape[2]
    queries, width = at(block, 0), block.shape[2]
    for index in range(page_count):
        page, following = _page_and_next(transposed, head, pages, index, page_count)
        for column in range(0, PAGE, COLUMNS):
            c, b, next_b = (
                at(scores, index * PAGE + column),
                at(page, column),
                at(following, column),
            )
            multiply_strip(c, stride, queries, width, 1, b, PAGE, rows, size, False, next_b)


@serial
def mix_pages(
    block: Array, rows: int, weights: Pointer, stride: int,
    values: Array, head: int, pages: Pointer, length: int,
) -> None:  # fmt: skip
    """block = weights @ values, over `length` tokens stored as [heads, pages, PAGE, width]."""
    width, page_count = values.shape[3], (length + PAGE - 1) // PAGE
    for start in range(0, length, PAGE):
        page, following = _page_and_next(values, head, pages, start // PAGE, page_count)
        a, depth = at(weights, start), min(PAGE, length - start)
        for column in range(0, width, COLUMNS):
            c, b = at(block, column), at(page, column)
            multiply_strip(
                c, width, a, stride, 1, b, width, rows, depth, start > 0, at(following, column)
            )


@serial
def softmax(scores: Pointer, count: int) -> None:
    inverse = ONE / exponentiate(scores, count, largest(scores, count), ONE)
    for i in range(count):
        scores[i] *= inverse
