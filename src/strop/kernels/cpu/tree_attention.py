"""Attention over a prefix tree, forward and backward. Pages that hold no ancestor are skipped."""

import math
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from strop.kernels import reference
from strop.kernels.cpu.attention_steps import (
    BLOCK_ROWS,
    dot_pages,
    gather_rows,
    mix_pages,
    scatter_rows,
    score_buffer,
    softmax,
)
from strop.kernels.cpu.scalars import (
    MINUS_INFINITY,
    ONE,
    ZERO,
    Array,
    Pointer,
    as_array,
    at,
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
        out = q.new_empty(*q.shape[:2], v.shape[2])
        settings = tree, len(k) - len(q), np.float32(how.scale), how.window
        _forward(as_array(out), as_array(q), _transposed(k), _paged(v), *settings, workers())
        ctx.save_for_backward(q, k, v)
        ctx.settings = settings
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        keys, values = _paged(k), _paged(v)
        # Workers that share a KV head each add to a copy of its gradients.
        copies = workers() // math.gcd(workers(), k.shape[1])
        d_q = q.new_empty(q.shape)
        d_k, d_v = (np.zeros((copies, *part.shape), np.float32) for part in (keys, values))
        _backward(
            as_array(d_q), d_k, d_v, as_array(gradients[0]), as_array(q),
            keys, _transposed(k), _transposed(v), *ctx.settings,
        )  # fmt: skip
        return d_q, _unpaged(d_k, k), _unpaged(d_v, v), None, None


def _tree(layout: TreeLayout) -> Array:
    """Positions and ends as two rows, padded to whole pages with tokens that nothing sees."""
    tokens = len(layout.ends)
    tree = np.zeros((2, tokens + -tokens % PAGE), np.int32)
    tree[:, :tokens] = layout.positions, layout.ends
    return tree


def _paged(x: Tensor) -> Array:
    """[tokens, heads, size] as [heads, pages, PAGE, size], padded with zeros to whole strips."""
    tokens, heads, size = x.shape
    pages = np.zeros((heads, -(-tokens // PAGE), PAGE, size + -size % COLUMNS), np.float32)
    _fill_pages(pages, as_array(x), pages.shape[3], 1)
    return pages


def _transposed(x: Tensor) -> Array:
    """As [heads, pages, size, PAGE]."""
    tokens, heads, size = x.shape
    pages = np.zeros((heads, -(-tokens // PAGE), size, PAGE), np.float32)
    _fill_pages(pages, as_array(x), 1, PAGE)
    return pages


@parallel
def _fill_pages(pages: Array, x: Array, token_step: int, value_step: int) -> None:
    (tokens, heads, size), count = x.shape, pages.shape[1]
    for task in prange(heads * count):
        head, first = np.int64(task) // count, np.int64(task) % count * PAGE
        page = at(pages, np.int64(task) * pages.shape[2] * pages.shape[3])
        for token in range(first, min(first + PAGE, tokens)):
            source, target = (
                at(x, (token * heads + head) * size),
                at(page, token % PAGE * token_step),
            )
            for i in range(size):
                store(target, i * value_step, load(source, i))


def _unpaged(copies: Array, like: Tensor) -> Tensor:
    total = torch.from_numpy(copies).sum(0).flatten(1, 2).transpose(0, 1)
    return total[: len(like), :, : like.shape[2]].to(like.dtype)


@serial
def _find_pages(pages: Array, seen: Array, tree: Array, first: int, count: int, window: int) -> int:
    """Lists the pages that `count` tokens from `first` see, and copies their part of the tree."""
    positions, ends = at(tree, 0), at(tree, tree.shape[1])
    shallowest = positions[first]
    for token in range(first, first + count):
        shallowest = min(shallowest, positions[token])
    found = 0
    for start in range(0, first + count, PAGE):
        needed = False
        for key in range(start, start + PAGE):
            needed |= (ends[key] > first) & (shallowest - positions[key] < window)
        if needed:
            pages[found] = start // PAGE
            for offset in range(PAGE):
                seen[0, found * PAGE + offset] = start + offset
                seen[1, found * PAGE + offset] = positions[start + offset]
                seen[2, found * PAGE + offset] = ends[start + offset]
            found += 1
    return found


@serial
def _probabilities(
    scores: Pointer, stride: int, block: Array, keys: Array, head: int,
    pages: Array, seen: Array, tree: Array, first: int, count: int, window: int,
) -> int:  # fmt: skip
    """Fills `scores` with the block's attention weights, and returns how many pages they span."""
    found, group = _find_pages(pages, seen, tree, first, count, window), block.shape[1]
    dot_pages(scores, stride, block, count * group, keys, head, at(pages, 0), found)
    indices, positions, ends = at(seen, 0), at(seen, seen.shape[1]), at(seen, 2 * seen.shape[1])
    for row in range(count * group):
        token = np.int32(first + row // group)
        too_old, line = np.int32(tree[0, token] - window), at(scores, row * stride)
        for i in range(found * PAGE):
            visible = (indices[i] <= token) & (token < ends[i]) & (positions[i] > too_old)
            line[i] = line[i] if visible else MINUS_INFINITY
        softmax(line, found * PAGE)
    return found


@parallel
def _forward(
    out: Array, q: Array, keys: Array, values: Array,
    tree: Array, first: int, scale: Any, window: int, workers: int,
) -> None:  # fmt: skip
    kv_heads, page_count, size, _ = keys.shape
    group = q.shape[1] // kv_heads
    step = max(1, BLOCK_ROWS // group)
    blocks = (len(q) + step - 1) // step
    for worker in prange(workers):
        scores, stride = score_buffer(step * group, page_count)
        pages, seen = np.empty(page_count, np.int64), np.empty((3, page_count * PAGE), np.int32)
        queries = np.empty((step, group, size), np.float32)
        mixed = np.empty((step, group, values.shape[3]), np.float32)
        for task in range(np.int64(worker), kv_heads * blocks, workers):
            head, token = task // blocks, task % blocks * step
            count, p = min(step, len(q) - token), at(scores, 0)
            gather_rows(queries, q, token, count, head, scale)
            found = _probabilities(
                p, stride, queries, keys, head, pages, seen, tree, first + token, count, window
            )
            mix_pages(mixed, count * group, p, stride, values, head, at(pages, 0), found * PAGE)
            scatter_rows(out, mixed, token, count, head, ONE)


@serial
def _add_to_pages(
    target: Array, head: int, pages: Array, found: int,
    weights: Pointer, stride: int, block: Array, rows: int,
) -> None:  # fmt: skip
    """target += weights.T @ block, for a target stored as [heads, pages, PAGE, width]."""
    capacity, width = target.shape[1], target.shape[3]
    for index in range(found):
        page, a = (
            at(target, (head * capacity + pages[index]) * PAGE * width),
            at(weights, index * PAGE),
        )
        for column in range(0, width, COLUMNS):
            c, b = at(page, column), at(block, column)
            multiply_strip(c, width, a, 1, stride, b, width, PAGE, rows, True, b)


@serial
def _softmax_backward(gradient: Pointer, probabilities: Pointer, count: int) -> None:
    mean = ZERO
    for i in range(count):
        mean += gradient[i] * probabilities[i]
    for i in range(count):
        gradient[i] = probabilities[i] * (gradient[i] - mean)


@parallel
def _backward(
    d_q: Array, d_k: Array, d_v: Array, d_out: Array, q: Array,
    keys: Array, keys_transposed: Array, values_transposed: Array,
    tree: Array, first: int, scale: Any, window: int,
) -> None:  # fmt: skip
    copies, kv_heads, page_count, _, key_width = d_k.shape
    group = q.shape[1] // kv_heads
    step = max(1, BLOCK_ROWS // group)
    for task in prange(kv_heads * copies):
        head, copy = np.int64(task) // copies, np.int64(task) % copies
        scores, stride = score_buffer(2 * step * group, page_count)
        pages, seen = np.empty(page_count, np.int64), np.empty((3, page_count * PAGE), np.int32)
        queries = np.zeros((step, group, key_width), np.float32)
        d_queries = np.empty((step, group, key_width), np.float32)
        d_mixed = np.zeros((step, group, d_v.shape[4]), np.float32)
        for token in range(copy * step, len(q), copies * step):
            count = min(step, len(q) - token)
            rows, p, d = count * group, at(scores, 0), at(scores, step * group * stride)
            gather_rows(queries, q, token, count, head, scale)
            gather_rows(d_mixed, d_out, token, count, head, ONE)
            found = _probabilities(
                p, stride, queries, keys_transposed, head,
                pages, seen, tree, first + token, count, window,
            )  # fmt: skip
            dot_pages(d, stride, d_mixed, rows, values_transposed, head, at(pages, 0), found)
            for row in range(rows):
                _softmax_backward(at(d, row * stride), at(p, row * stride), found * PAGE)
            _add_to_pages(d_v[copy], head, pages, found, p, stride, d_mixed, rows)
            _add_to_pages(d_k[copy], head, pages, found, d, stride, queries, rows)
            mix_pages(d_queries, rows, d, stride, keys, head, at(pages, 0), found * PAGE)
            scatter_rows(d_q, d_queries, token, count, head, scale)
