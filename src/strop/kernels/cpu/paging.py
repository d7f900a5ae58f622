"""A Stream's keys and values as pages, which is how attention reads them, and back."""

from typing import Any

import numpy as np
from numba import prange
from torch import Tensor

from strop.kernels.buffers import empty_like
from strop.kernels.cpu.scalars import ONE, Array, as_array, at, copy_scaled, load, parallel, store
from strop.kernels.cpu.tile import COLUMNS
from strop.kernels.layouts import PAGE, pages_for


def as_pages(x: Tensor, dtype: Any) -> Array:
    """[tokens, heads, size] as [heads, pages, PAGE, size], padded with zeros to whole strips."""
    tokens, heads, size = x.shape
    pages = np.zeros((heads, pages_for(tokens), PAGE, size + -size % COLUMNS), dtype)
    _fill_pages(pages, as_array(x), False)
    return pages


def as_transposed_pages(x: Tensor, dtype: Any) -> Array:
    """As [heads, pages, size, PAGE]."""
    tokens, heads, size = x.shape
    pages = np.zeros((heads, pages_for(tokens), size, PAGE), dtype)
    _fill_pages(pages, as_array(x), True)
    return pages


def sum_transposed_pages(copies: Array, like: Tensor) -> Tensor:
    """Adds up several sets of transposed pages, into a tensor like the one that they are of."""
    total = empty_like(like)
    _sum_pages(as_array(total), copies)
    return total


@parallel
def _fill_pages(pages: Array, x: Array, is_transposed: bool) -> None:
    (tokens, heads, size), (_, count, height, width) = x.shape, pages.shape
    for task in prange(heads * count):
        head, first = np.int64(task) // count, np.int64(task) % count * PAGE
        page = at(pages, np.int64(task) * height * width)
        for offset in range(min(PAGE, tokens - first)):
            source = at(x, ((first + offset) * heads + head) * size)
            if is_transposed:
                for i in range(size):
                    store(page, i * PAGE + offset, load(source, i))
            else:
                copy_scaled(at(page, offset * width), source, size, ONE)


@parallel
def _sum_pages(total: Array, copies: Array) -> None:
    """The first copy is used up."""
    (tokens, heads, size), count = total.shape, copies.shape[2]
    for task in prange(heads * count):
        head, first = np.int64(task) // count, np.int64(task) % count * PAGE
        page = at(copies, np.int64(task) * size * PAGE)
        for copy in range(1, len(copies)):
            other = at(page, copy * heads * count * size * PAGE)
            for i in range(size * PAGE):
                store(page, i, page[i] + other[i])
        for offset in range(min(PAGE, tokens - first)):
            target = at(total, ((first + offset) * heads + head) * size)
            for i in range(size):
                store(target, i, page[i * PAGE + offset])
