"""Attention over the paged cache, for prefill and decoding alike."""

from typing import Any

import numpy as np
from numba import prange
from torch import Tensor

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
    ONE,
    ZERO,
    Array,
    Pointer,
    as_array,
    at,
    copy_scaled,
    exp,
    load,
    parallel,
    parallel_rows,
    prefetch,
    serial,
    store,
    workers,
)
from strop.kernels.layouts import PAGE, Attention, LayerCache, PagedLayout


def paged_attention(
    q: Tensor, k: Tensor, v: Tensor, cache: LayerCache, layout: PagedLayout, how: Attention
) -> Tensor:
    out = q.new_empty(*q.shape[:2], v.shape[2])
    keys, values = as_array(cache.keys), as_array(cache.values)
    _write(as_array(k), as_array(v), keys, values, layout.slots)
    _attend(
        as_array(out), as_array(q), keys, values, layout.starts, layout.positions, layout.pages,
        np.float32(how.scale), how.window, np.float32(how.softcap), workers(),
    )  # fmt: skip
    return out


@parallel_rows
def _write(k: Array, v: Array, keys: Array, values: Array, slots: Array) -> None:
    (heads, pages, size, _), value_size, width = keys.shape, v.shape[2], values.shape[3]
    for token in prange(len(k)):
        page, offset = slots[token] // PAGE, slots[token] % PAGE
        for head in range(heads if page >= 0 else 0):
            column, row = (
                at(keys, (head * pages + page) * size * PAGE + offset),
                token * heads + head,
            )
            for i in range(size):  # each store is to another line, and they'd miss one by one
                prefetch(at(column, i * PAGE))
            target = at(values, ((head * pages + page) * PAGE + offset) * width)
            copy_scaled(target, at(v, row * value_size), value_size, ONE)
            for i in range(value_size, width):
                store(target, i, ZERO)
            for i in range(size):
                store(column, i * PAGE, load(at(k, row * size), i))


@serial
def _blocks(starts: Array, positions: Array, step: int, window: int) -> Array:
    """Rows of (sequence, first token, token count, cost of all blocks before this one)."""
    blocks = np.zeros((len(starts) + len(positions) // step, 4), np.int64)
    count = 0
    for sequence in range(len(starts) - 1):
        for token in range(starts[sequence], starts[sequence + 1], step):
            tokens = min(step, starts[sequence + 1] - token)
            blocks[count, 0], blocks[count, 1], blocks[count, 2] = sequence, token, tokens
            context = min(positions[token], window) + PAGE
            blocks[count + 1, 3] = blocks[count, 3] + (tokens + 1) * context
            count += 1
    return blocks[: count + 1]


@serial
def _weigh(line: Pointer, first: int, end: int, length: int, softcap: Any) -> None:
    """Turns scores into weights, of which only those from `first` to `end` are not zero."""
    visible = at(line, first)
    if softcap:
        for i in range(end - first):
            growth = exp((visible[i] + visible[i]) / softcap)
            visible[i] = softcap * (ONE - (ONE + ONE) / (growth + ONE))
    softmax(visible, end - first)
    for i in range(first):
        line[i] = ZERO
    for i in range(end, length):
        line[i] = ZERO


@parallel
def _attend(
    out: Array, q: Array, keys: Array, values: Array, starts: Array, positions: Array, pages: Array,
    scale: Any, window: int, softcap: Any, workers: int,
) -> None:  # fmt: skip
    kv_heads, _, size, _ = keys.shape
    group = q.shape[1] // kv_heads
    step = max(1, BLOCK_ROWS // group)
    blocks = _blocks(starts, positions, step, window)
    head_cost = blocks[-1, 3]
    for worker in prange(workers):
        scores, stride = score_buffer(step * group, pages.shape[1])
        queries = np.empty((step, group, size), np.float32)
        mixed = np.empty((step, group, values.shape[3]), np.float32)
        # Neighbours often share a prompt, so each worker takes a run of them, a head at a time:
        # the shared pages then come from its cache, not from memory.
        for head in range(kv_heads):
            for block in range(len(blocks) - 1):
                cost_before = head * head_cost + blocks[block, 3]
                if cost_before * workers // (kv_heads * head_cost) != np.int64(worker):
                    continue
                sequence, token, count = blocks[block, 0], blocks[block, 1], blocks[block, 2]
                skipped = max(positions[token] + 1 - window, 0) // PAGE
                first_end = positions[token] + 1 - skipped * PAGE
                table, p = at(pages, sequence * pages.shape[1] + skipped), at(scores, 0)
                rows, length = count * group, first_end + count - 1
                gather_rows(queries, q, token, count, head, scale)
                dot_pages(p, stride, queries, rows, keys, head, table, (length + PAGE - 1) // PAGE)
                for row in range(rows):
                    end = first_end + row // group
                    _weigh(at(p, row * stride), max(end - window, 0), end, length, softcap)
                mix_pages(mixed, rows, p, stride, values, head, table, length)
                scatter_rows(out, mixed, token, count, head, ONE)
