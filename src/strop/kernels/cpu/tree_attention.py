"""Attention over a prefix tree, forward and backward. Pages that hold no ancestor are skipped."""

import math
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from strop.kernels import reference
from strop.kernels.buffers import empty_like
from strop.kernels.cpu.attention_steps import (
    BLOCK_ROWS,
    CHUNK_PAGES,
    STRIDE,
    dot_pages,
    gather_rows,
    mix_pages,
    operand_type,
    row_of,
    scatter_rows,
    weigh_chunk,
)
from strop.kernels.cpu.paging import as_pages, as_transposed_pages, sum_transposed_pages
from strop.kernels.cpu.scalars import (
    MINUS_INFINITY,
    ZERO,
    Array,
    Pointer,
    as_array,
    at,
    exp,
    load,
    parallel,
    serial,
    store,
    workers,
)
from strop.kernels.cpu.tile import COLUMNS, multiply_strip
from strop.kernels.layouts import PAGE, Attention, TreeLayout


def tree_attention(q: Tensor, k: Tensor, v: Tensor, layout: TreeLayout, how: Attention) -> Tensor:
    if how.softcap:
        return reference.tree_attention(q, k, v, layout, how)
    out: Tensor = TreeAttention.apply(q, k, v, _tree(layout), how)
    return out


class TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, tree: Array, how: Attention) -> Tensor:
        out = empty_like(q, *q.shape[:2], v.shape[2])
        log_totals = np.empty((*q.shape[:2], 1), np.float32)
        settings = log_totals, tree, len(k) - len(q), np.float32(how.scale), how.window
        operand = operand_type(q.dtype)
        keys, values = as_transposed_pages(k, operand), as_pages(v, operand)
        _forward(as_array(out), as_array(q), keys, values, *settings, workers())
        ctx.save_for_backward(q, k, v, out)
        ctx.settings = settings
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out = ctx.saved_tensors
        operand, d_q = operand_type(q.dtype), empty_like(q)
        transposed = [as_transposed_pages(part, operand) for part in (k, v)]
        # Workers that share a KV head each add to a copy of its gradients.
        copies = workers() // math.gcd(workers(), k.shape[1])
        d_k, d_v = (np.empty((copies, *part.shape), np.float32) for part in transposed)
        _backward(
            as_array(d_q), d_k, d_v, *map(as_array, (gradients[0], out, q)),
            as_pages(k, operand), *transposed, *ctx.settings,
        )  # fmt: skip
        return d_q, sum_transposed_pages(d_k, k), sum_transposed_pages(d_v, v), None, None


def _tree(layout: TreeLayout) -> Array:
    """Positions and ends as two rows, padded to whole pages with tokens that nothing sees."""
    tokens = len(layout.ends)
    tree = np.zeros((2, tokens + -tokens % PAGE), np.int32)
    tree[:, :tokens] = layout.positions, layout.ends
    return tree


@serial
def _find_pages(
    pages: Array, is_partial: Array, tree: Array, first: int, count: int, window: int
) -> int:
    """Lists the pages that `count` tokens from `first` see, and those that they see only partly."""
    positions, ends = at(tree, 0), at(tree, tree.shape[1])
    shallowest = deepest = positions[first]
    for token in range(first, first + count):
        shallowest, deepest = min(shallowest, positions[token]), max(deepest, positions[token])
    found = 0
    for start in range(0, first + count, PAGE):
        is_seen, is_hidden = False, start + PAGE > first + 1
        for key in range(start, start + PAGE):
            is_seen |= (ends[key] > first) & (shallowest - positions[key] < window)
            is_hidden |= (ends[key] < first + count) | (deepest - positions[key] >= window)
        if is_seen:
            pages[found], is_partial[start // PAGE] = start // PAGE, is_hidden
            found += 1
    return found


@serial
def _mask(
    scores: Array, rows: int, group: int, pages: Pointer, page_count: int,
    is_partial: Array, tree: Array, first: int, window: int,
) -> None:  # fmt: skip
    for index in range(page_count):
        start = pages[index] * PAGE
        positions, ends = at(tree, start), at(tree, tree.shape[1] + start)
        for token in range(first, first + rows // group if is_partial[pages[index]] else 0):
            now, too_old = np.int32(token), np.int32(tree[0, token] - window)
            hidden = np.uint32(0)
            for i in range(PAGE):
                is_hidden = (
                    (np.int32(start + i) > now) | (ends[i] <= now) | (positions[i] <= too_old)
                )
                hidden |= np.uint32(is_hidden) << np.uint32(i)
            for row in range((token - first) * group, (token - first + 1) * group):
                line = at(scores, row * STRIDE + index * PAGE)
                for i in range(PAGE):
                    line[i] = MINUS_INFINITY if np.uint32(hidden) & np.uint32(1 << i) else line[i]


@parallel
def _forward(
    out: Array, q: Array, keys: Array, values: Array,
    log_totals: Array, tree: Array, first: int, scale: Any, window: int, workers: int,
) -> None:  # fmt: skip
    kv_heads, page_count, size, _ = keys.shape
    group = q.shape[1] // kv_heads
    step = max(1, BLOCK_ROWS // group)
    blocks = (len(q) + step - 1) // step
    for worker in prange(workers):
        pages, is_partial = np.empty(page_count, np.int64), np.empty(page_count, np.bool_)
        scores = np.empty((step * group, STRIDE), np.float32)
        weights = np.empty((step * group, STRIDE), keys.dtype)
        tops, totals = np.empty(step * group, np.float32), np.empty(step * group, np.float32)
        queries = np.empty((step, group, size), keys.dtype)
        mixed = np.empty((step, group, values.shape[3]), np.float32)
        for task in range(np.int64(worker), kv_heads * blocks, workers):
            head, token = task // blocks, task % blocks * step
            count = min(step, len(q) - token)
            rows = count * group
            gather_rows(queries, q, token, count, head)
            found = _find_pages(pages, is_partial, tree, first + token, count, window)
            for start in range(0, found, CHUNK_PAGES):
                chunk, some = at(pages, start), min(found - start, CHUNK_PAGES)
                dot_pages(scores, queries, rows, keys, head, chunk, some)
                _mask(scores, rows, group, chunk, some, is_partial, tree, first + token, window)
                weigh_chunk(
                    weights, scores, rows, some * PAGE, scale, mixed, tops, totals, not start
                )
                mix_pages(mixed, rows, weights, values, head, chunk, some * PAGE, start > 0)
            scatter_rows(out, mixed, token, count, head, totals)
            for row in range(rows):
                log_total = tops[row] * scale + np.log(totals[row])
                store(row_of(log_totals, token, head, group, row), 0, log_total)


@serial
def _transpose_block(target: Array, block: Array, rows: int) -> None:
    (size, capacity), width = target.shape, block.shape[2]
    for row in range(rows):
        column, line = at(target, row), at(block, row * width)
        for i in range(size):
            column[i * capacity] = line[i]


@serial
def _add_to_pages(
    target: Array, pages: Pointer, page_count: int, transposed: Array, weights: Array, rows: int
) -> None:
    """target += transposed @ weights, for a target stored as [pages, size, PAGE]."""
    a, (size, capacity) = at(transposed, 0), transposed.shape
    for index in range(page_count):
        for column in range(0, PAGE, COLUMNS):
            c, b = (
                at(target, pages[index] * size * PAGE + column),
                at(weights, index * PAGE + column),
            )
            multiply_strip(c, PAGE, a, capacity, 1, b, STRIDE, size, rows, True, b)


@serial
def _dot(first: Pointer, second: Pointer, count: int) -> Any:
    total = ZERO
    for i in range(count):
        total += load(first, i) * load(second, i)
    return total


@serial
def _softmax_backward(
    weights: Pointer, d_scores: Pointer, scores: Pointer, d_weights: Pointer,
    count: int, scale: Any, log_total: Any, mean: Any,
) -> None:  # fmt: skip
    """Makes one row's weights again. `mean` is the weighted mean of all of its `d_weights`."""
    for i in range(count):
        weight = exp(scores[i] * scale - log_total)
        store(weights, i, weight)
        store(d_scores, i, weight * scale * (d_weights[i] - mean))


@parallel
def _backward(
    d_q: Array, d_k: Array, d_v: Array, d_out: Array, out: Array, q: Array,
    keys: Array, keys_transposed: Array, values_transposed: Array,
    log_totals: Array, tree: Array, first: int, scale: Any, window: int,
) -> None:  # fmt: skip
    (copies, kv_heads, page_count, size, _), value_size = d_k.shape, out.shape[2]
    group = q.shape[1] // kv_heads
    step = max(1, BLOCK_ROWS // group)
    for task in prange(kv_heads * copies):
        head, copy, most = np.int64(task) // copies, np.int64(task) % copies, step * group
        pages, is_partial = np.empty(page_count, np.int64), np.empty(page_count, np.bool_)
        scores, d_weights = (
            np.empty((most, STRIDE), np.float32),
            np.empty((most, STRIDE), np.float32),
        )
        weights, d_scores = (
            np.empty((most, STRIDE), keys.dtype),
            np.empty((most, STRIDE), keys.dtype),
        )
        queries = np.empty((step, group, size), keys.dtype)
        d_mixed = np.empty((step, group, value_size), keys.dtype)
        queries_transposed = np.empty((size, most), keys.dtype)
        d_mixed_transposed = np.empty((value_size, most), keys.dtype)
        d_queries = np.empty((step, group, keys.shape[3]), np.float32)
        means, ones = np.empty(most, np.float32), np.ones(most, np.float32)
        d_keys, d_values = d_k[copy, head], d_v[copy, head]
        d_keys.fill(0)
        d_values.fill(0)
        for token in range(copy * step, len(q), copies * step):
            count = min(step, len(q) - token)
            rows = count * group
            gather_rows(queries, q, token, count, head)
            gather_rows(d_mixed, d_out, token, count, head)
            _transpose_block(queries_transposed, queries, rows)
            _transpose_block(d_mixed_transposed, d_mixed, rows)
            for row in range(rows):
                line = row_of(out, token, head, group, row)
                means[row] = _dot(at(d_mixed, row * value_size), line, value_size)
            found = _find_pages(pages, is_partial, tree, first + token, count, window)
            for start in range(0, found, CHUNK_PAGES):
                chunk, some = at(pages, start), min(found - start, CHUNK_PAGES)
                dot_pages(scores, queries, rows, keys_transposed, head, chunk, some)
                _mask(scores, rows, group, chunk, some, is_partial, tree, first + token, window)
                dot_pages(d_weights, d_mixed, rows, values_transposed, head, chunk, some)
                for row in range(rows):
                    _softmax_backward(
                        at(weights, row * STRIDE), at(d_scores, row * STRIDE),
                        at(scores, row * STRIDE), at(d_weights, row * STRIDE), some * PAGE,
                        scale, row_of(log_totals, token, head, group, row)[0], means[row],
                    )  # fmt: skip
                _add_to_pages(d_values, chunk, some, d_mixed_transposed, weights, rows)
                _add_to_pages(d_keys, chunk, some, queries_transposed, d_scores, rows)
                mix_pages(d_queries, rows, d_scores, keys, head, chunk, some * PAGE, start > 0)
            scatter_rows(d_q, d_queries, token, count, head, ones)
