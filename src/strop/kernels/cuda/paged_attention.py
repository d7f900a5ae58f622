"""Attention over the paged cache, for prefill and decoding alike.

A task is some neighbouring tokens and a range of pages. In decoding, the pages that neighbours
share are one task for all of them, so a group's prompt is read once. Ranges are also split between
programs, and a last kernel merges each token's parts.
"""

from functools import partial

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from strop.kernels import layouts
from strop.kernels.cuda.attention_steps import (
    finish_mixing,
    load_heads,
    mix_in,
    padded,
    scores_of,
    start_mixing,
    store_heads,
)
from strop.kernels.cuda.launching import blocks, launch
from strop.kernels.layouts import Attention, LayerCache, PagedLayout, power_of_two

PAGE, _stored = tl.constexpr(layouts.PAGE), triton.constexpr_function(layouts.stored_value_size)
# A task's columns. `IS_SHARED` also selects the second half of a token's parts.
TOKEN, COUNT, SEQUENCE, FIRST_PAGE, END_PAGE, IS_SHARED, FIELDS = map(tl.constexpr, range(7))
ENOUGH_PROGRAMS, MOST_SPLITS = 1024, 16
WRITTEN_TOKENS = 16  # by one program


def paged_attention(
    q: Tensor, k: Tensor, v: Tensor, cache: LayerCache, layout: PagedLayout, how: Attention
) -> Tensor:
    (tokens, heads, size), (_, kv_heads, value_size) = q.shape, v.shape
    sizes = {"KV_HEADS": kv_heads, "SIZE": size, "VALUE_SIZE": value_size}
    slots, positions, pages = (
        layout.sent(name, q.device) for name in ("slots", "positions", "pages")
    )
    grid = blocks(tokens, WRITTEN_TOKENS), kv_heads
    written = k.contiguous(), v.contiguous(), cache.addresses, slots, tokens
    launch(_write, grid, *written, **sizes, BLOCK=WRITTEN_TOKENS)

    group, decodes = heads // kv_heads, tokens == len(pages)
    rows = power_of_two(group, 64 if q.itemsize == 2 and max(size, value_size) <= 128 else 32)
    plan = partial(decoding_tasks if decodes else _prefill_tasks, layout, rows // group)
    tasks = layout.uploads.get(rows // group, plan, q.device)
    out = parts = q.new_empty(tokens, heads, value_size)
    splits, log_totals = 1, None
    if decodes:  # by shapes alone, so that a CUDA graph holds for any lengths
        splits = max(blocks(ENOUGH_PROGRAMS, tokens * kv_heads), pages.shape[1] // 32)
        splits = min(power_of_two(splits), MOST_SPLITS)
        log_totals = q.new_empty(tokens, heads, 2 * splits, dtype=torch.float32)
        parts = log_totals.new_empty(*log_totals.shape, value_size)
    launch(
        _attend, (len(tasks), kv_heads, splits),
        parts, log_totals, q.contiguous(), cache.addresses, tasks, positions, pages,
        pages.shape[1], how.window, how.scale,
        **sizes, GROUP=group, SOFTCAP=float(how.softcap), ROWS=rows, num_stages=2,
    )  # fmt: skip
    if decodes:
        launch(_merge, (tokens, heads), out, parts, log_totals, tasks, 2 * splits, value_size)
    return out


def _prefill_tasks(layout: PagedLayout, most: int) -> np.ndarray:
    tasks = []
    for sequence, end in enumerate(layout.starts[1:].tolist()):
        for token in range(layout.starts[sequence], end, most):
            count = min(most, end - token)
            end_page = layout.positions[token + count - 1] // layouts.PAGE + 1
            tasks.append((token, count, sequence, 0, end_page, 0))
    return np.array(tasks, np.int32)


def decoding_tasks(layout: PagedLayout, most: int) -> np.ndarray:
    """One for each token, then those that up to `most` share, then empty ones to a fixed number."""
    pages, count, full = layout.pages, len(layout.pages), layout.positions // layouts.PAGE
    tasks = np.zeros((count + count // 2, FIELDS.value), np.int32)
    own = tasks[:count].T
    own[TOKEN] = own[SEQUENCE] = np.arange(count)
    own[COUNT], own[END_PAGE] = 1, full + 1
    is_full = np.arange(pages.shape[1]) < np.minimum(full[1:], full[:-1])[:, None]
    with_next = ((pages[1:] == pages[:-1]) & is_full).argmin(1).tolist()
    first, unused = 0, iter(tasks[count:])
    while first < count:
        end, shared = first + 1, pages.shape[1]
        while end < min(first + most, count):
            fewer = min(shared, with_next[end - 1])
            if (end - first) * fewer <= (end - first - 1) * shared:  # it would save no reading
                break
            end, shared = end + 1, fewer
        if end - first > 1:
            next(unused)[:] = first, end - first, first, 0, shared, 1
            own[FIRST_PAGE, first:end] = shared
        first = end
    return tasks


@triton.jit
def _cache_of(
    addresses: tl.tensor, like: tl.tensor, head: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Where a head's keys and values start. Read from memory, so a graph survives a new cache."""
    keys = tl.multiple_of(tl.load(addresses).to(like.dtype), 16)
    values = tl.multiple_of(tl.load(addresses + 1).to(like.dtype), 16)
    first = head * tl.load(addresses + 2) * PAGE
    return keys + first * SIZE, values + first * WIDTH


@triton.jit(do_not_specialize=["tokens"])
def _write(
    k: tl.tensor, v: tl.tensor, addresses: tl.tensor, slots: tl.tensor, tokens: tl.tensor,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, head = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    keys, values = _cache_of(addresses, k, head, SIZE, _stored(VALUE_SIZE))
    slot = tl.load(slots + token, token < tokens, -1)
    rows, real = token * KV_HEADS + head, slot >= 0
    i = tl.arange(0, padded(SIZE))[None, :]
    places = (slot // PAGE * SIZE * PAGE + slot % PAGE)[:, None] + i * PAGE
    tl.store(keys + places, load_heads(k, rows, real, SIZE), real[:, None] & (i < SIZE))
    j = tl.arange(0, padded(VALUE_SIZE))[None, :]
    places, inside = slot[:, None] * _stored(VALUE_SIZE) + j, real[:, None] & (j < VALUE_SIZE)
    tl.store(values + places, load_heads(v, rows, real, VALUE_SIZE), inside)


@triton.jit(do_not_specialize=["stride", "window"])
def _attend(
    out: tl.tensor, log_totals: tl.tensor, q: tl.tensor, addresses: tl.tensor, tasks: tl.tensor,
    positions: tl.tensor, pages: tl.tensor, stride: tl.tensor, window: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    GROUP: tl.constexpr, SOFTCAP: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    task = tasks + tl.program_id(0) * FIELDS
    rows, table = tl.load(task + COUNT) * GROUP, pages + tl.load(task + SEQUENCE) * stride
    if rows > 16:
        _do_task(
            out, log_totals, q, addresses, task, positions, table, window, scale,
            KV_HEADS, SIZE, VALUE_SIZE, GROUP, SOFTCAP, ROWS,
        )  # fmt: skip
    elif rows > 0:
        _do_task(
            out, log_totals, q, addresses, task, positions, table, window, scale,
            KV_HEADS, SIZE, VALUE_SIZE, GROUP, SOFTCAP, 16,
        )  # fmt: skip


@triton.jit
def _do_task(
    out: tl.tensor, log_totals: tl.tensor, q: tl.tensor, addresses: tl.tensor, task: tl.tensor,
    positions: tl.tensor, table: tl.tensor, window: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    GROUP: tl.constexpr, SOFTCAP: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Its rows are the task's tokens times the query heads that share one KV head."""
    head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    keys, values = _cache_of(addresses, q, head, SIZE, _stored(VALUE_SIZE))
    row = tl.arange(0, ROWS)
    inside = row < tl.load(task + COUNT) * GROUP
    token = tl.load(task + TOKEN) + tl.where(inside, row // GROUP, 0)
    rows, position = (token * KV_HEADS + head) * GROUP + row % GROUP, tl.load(positions + token)
    position = position.to(tl.int32)
    queries, latest = load_heads(q, rows, inside, SIZE), tl.max(position)
    first = tl.maximum(tl.load(task + FIRST_PAGE), (tl.min(position) + 1 - window) // PAGE)
    count = tl.maximum(tl.load(task + END_PAGE) - first, 0)
    offset, i, j = tl.arange(0, PAGE), tl.arange(0, padded(SIZE)), tl.arange(0, padded(VALUE_SIZE))
    mixed, top, total = start_mixing(ROWS, VALUE_SIZE)
    for index in range(first + count * split // splits, first + count * (split + 1) // splits):
        page, place = tl.load(table + index) * PAGE, offset + index * PAGE
        transposed = tl.load(keys + page * SIZE + i[:, None] * PAGE + offset, i[:, None] < SIZE, 0)
        distance = position[:, None] - place[None, :]
        scores = scores_of(queries, transposed, scale, SOFTCAP)
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        written = (place[:, None] <= latest) & (j < VALUE_SIZE)  # the rest may hold NaN
        stored = tl.load(values + (page + offset[:, None]) * _stored(VALUE_SIZE) + j, written, 0)
        mixed, top, total = mix_in(mixed, top, total, scores, stored)
    mixed, log_total = finish_mixing(mixed, top, total)
    if log_totals is not None:
        rows = (2 * rows + tl.load(task + IS_SHARED)) * splits + split
        tl.store(log_totals + rows, log_total, inside)
    store_heads(out, rows, inside, mixed, VALUE_SIZE)


@triton.jit
def _merge(
    out: tl.tensor, parts: tl.tensor, log_totals: tl.tensor, tasks: tl.tensor,
    PARTS: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0)
    row, part = token * tl.num_programs(1) + tl.program_id(1), tl.arange(0, PARTS)
    exists = part < tl.where(tl.load(tasks + token * FIELDS + FIRST_PAGE) > 0, PARTS, PARTS // 2)
    log_total = tl.load(log_totals + row * PARTS + part, exists, float("-inf"))
    weights = tl.exp2(log_total - tl.max(log_total))
    mixed = tl.sum(load_heads(parts, row * PARTS + part, exists, SIZE) * weights[:, None], 0)
    i = tl.arange(0, padded(SIZE))
    tl.store(out + row.to(tl.int64) * SIZE + i, mixed / tl.sum(weights), i < SIZE)
