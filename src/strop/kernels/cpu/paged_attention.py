"""Attention over the paged cache, for prefill and decoding alike."""

from typing import Any

import numpy as np
from numba import prange
from torch import Tensor

from strop.kernels.buffers import empty_like
from strop.kernels.cpu.attention_steps import (
    BLOCK_ROWS,
    CHUNK_PAGES,
    STRIDE,
    dot_pages,
    gather_rows,
    mix_pages,
    operand_type,
    scatter_rows,
    weigh_chunk,
)
from strop.kernels.cpu.scalars import (
    MINUS_INFINITY,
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
    out = empty_like(q, *q.shape[:2], v.shape[2])
    keys, values = as_array(cache.keys), as_array(cache.values)
    _write(as_array(k), as_array(v), keys, values, layout.slots)
    _attend(
        as_array(out), as_array(q), keys, values, layout.starts, layout.positions, layout.pages,
        np.float32(how.scale), how.window, np.float32(how.softcap / how.scale),
        operand_type(q.dtype), workers(),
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
def _mask(line: Pointer, first: int, end: int, count: int, softcap: Any) -> None:
    """Of `count` scores, only those from `first` to `end` stay. Either may be out of range."""
    if softcap:
        for i in range(count):
            growth = exp((line[i] + line[i]) / softcap)
            line[i] = softcap * (ONE - (ONE + ONE) / (growth + ONE))
    for i in range(min(first, count)):
        line[i] = MINUS_INFINITY
    for i in range(max(end, 0), count):
        line[i] = MINUS_INFINITY


@parallel
def _attend(
    out: Array, q: Array, keys: Array, values: Array, starts: Array, positions: Array, pages: Array,
    scale: Any, window: int, softcap: Any, operand: Any, workers: int,
) -> None:  # fmt: skip
    kv_heads, _, size, _ = keys.shape
    group = q.shape[1] // kv_heads
    step = max(1, BLOCK_ROWS // group)
    blocks = _blocks(starts, positions, step, window)
    head_cost = blocks[-1, 3]
    for worker in prange(workers):
        scores = np.empty((step * group, STRIDE), np.float32)
        weights = np.empty((step * group, STRIDE), operand)
        tops, totals = np.empty(step * group, np.float32), np.empty(step * group, np.float32)
        queries = np.empty((step, group, size), operand)
        mixed = np.empty((step, group, values.shape[3]), np.float32)
        # Neighbours often share a prompt, so each worker takes a run of them, a head at a time:
        # the shared pages then come from its cache, not from memory.
        for head in range(kv_heads):
            for block in range(len(blocks) - 1):
                cost_before = head * head_cost + blocks[block, 3]
                if cost_before * workers // (kv_heads * head_cost) != np.int64(worker):
                    continue
                sequence, token, count = blocks[block, 0], blocks[block, 1], blocks[block, 2]
                skipped = max(positions[token] + 1 - window, 0) // PAGE * PAGE
                rows, length = count * group, positions[token] + count
                gather_rows(queries, q, token, count, head)
                for start in range(skipped, length, CHUNK_PAGES * PAGE):
                    table = at(pages, sequence * pages.shape[1] + start // PAGE)
                    known, is_first = min(length - start, CHUNK_PAGES * PAGE), start == skipped
                    whole = known + -known % PAGE
                    dot_pages(scores, queries, rows, keys, head, table, whole // PAGE)
                    for row in range(rows):
                        end = positions[token] + 1 + row // group - start
                        _mask(at(scores, row * STRIDE), end - window, end, whole, softcap)
                    weigh_chunk(weights, scores, rows, whole, scale, mixed, tops, totals, is_first)
                    mix_pages(mixed, rows, weights, values, head, table, known, not is_first)
                scatter_rows(out, mixed, token, count, head, totals)
