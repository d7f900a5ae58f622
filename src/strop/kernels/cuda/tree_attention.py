"""Flash attention over a prefix tree, forward and backward.

The host lists the blocks of keys that each block of queries sees. Other pairs are skipped, and a
pair that is wholly visible needs no mask. No sum is atomic, so a pass repeats exactly.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from strop.kernels.cuda.attention_steps import (
    LOG2_E,
    add_product,
    finish_mixing,
    load_heads,
    mix_in,
    padded,
    scores_of,
    start_mixing,
    store_heads,
)
from strop.kernels.cuda.launching import launch
from strop.kernels.layouts import NO_WINDOW, Attention, TreeLayout

LARGEST_BLOCK = 128
_VARYING = ["tokens", "first", "stride", "window"]  # or each length could compile anew


def tree_attention(q: Tensor, k: Tensor, v: Tensor, layout: TreeLayout, how: Attention) -> Tensor:
    out: Tensor = TreeAttention.apply(q.contiguous(), k.contiguous(), v.contiguous(), layout, how)
    return out


class TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, layout: TreeLayout, how: Attention
    ) -> Tensor:
        out = q.new_empty(*q.shape[:2], v.shape[2])
        log_totals = q.new_empty(q.shape[1], len(q), dtype=torch.float32)
        _launch(_forward, (out, log_totals), q, k, v, layout, how)
        ctx.save_for_backward(q, k, v, out, log_totals)
        ctx.settings = layout, how
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_totals = ctx.saved_tensors
        d_out, d_q, means = gradients[0].contiguous(), *map(torch.empty_like, (q, log_totals))
        # Each query head has a copy of its keys' gradients, so that more programs run at once.
        d_k, d_v = (x.new_empty(*x.shape[:2], q.shape[1] // x.shape[1], x.shape[2]) for x in (k, v))
        _launch(_backward_queries, (d_q, means, d_out, out, log_totals), q, k, v, *ctx.settings)
        _launch(_backward_keys, (d_k, d_v, means, d_out, log_totals), q, k, v, *ctx.settings)
        return d_q, d_k.sum(2), d_v.sum(2), None, None


def _launch(
    kernel: Any, own: tuple[Tensor, ...], q: Tensor, k: Tensor, v: Tensor,
    layout: TreeLayout, how: Attention,
) -> None:  # fmt: skip
    block, step, warps, stages = _tiling(kernel, max(q.shape[2], v.shape[2]), q)
    by_keys = kernel is _backward_keys
    settings = len(k) - len(q), how.window, *((step, block) if by_keys else (block, step)), by_keys
    lists = layout.uploads.get(settings, partial(_block_lists, layout, *settings), q.device)
    tree = layout.uploads.get("tree", partial(_tree, layout), q.device)
    launch(
        kernel, (len(lists), q.shape[1]), *own, q, k, v, tree, lists,
        lists.shape[1], len(k), len(k) - len(q), how.window, how.scale,
        HEADS=q.shape[1], KV_HEADS=k.shape[1], SIZE=q.shape[2], VALUE_SIZE=v.shape[2],
        SOFTCAP=float(how.softcap), WINDOWED=how.window != NO_WINDOW,
        BLOCK=block, STEP=step, num_warps=warps, num_stages=stages,
    )  # fmt: skip


def _tiling(kernel: Any, size: int, like: Tensor) -> tuple[int, int, int, int]:
    """The tokens that a program owns, those that it meets in a step, its warps and its stages."""
    row_bytes = size * like.itemsize
    block = 64 if row_bytes <= 256 and like.itemsize == 2 else 32 if row_bytes <= 512 else 16
    return block, block, 4, 2


def _tree(layout: TreeLayout) -> np.ndarray:
    """Each token's end and position, and then a block's worth of tokens that nothing sees."""
    pairs = np.stack([layout.ends, layout.positions], 1).astype(np.int32)
    return np.pad(pairs, ((0, LARGEST_BLOCK), (0, 0)))


def _block_lists(
    layout: TreeLayout, first: int, window: int, query_block: int, key_block: int, by_keys: bool
) -> np.ndarray:
    """A row for each block of queries (or keys), with the other side's blocks that it meets.

    A row starts with three indices into itself: the wholly visible blocks lie between the first
    two, and the partly visible ones between the last two.
    """
    tokens = len(layout.ends)
    keys, queries = np.arange(0, tokens, key_block), np.arange(first, tokens, query_block)
    start, last = queries[:, None], np.minimum(queries + query_block, tokens)[:, None] - 1

    def extremes(values: np.ndarray, starts: np.ndarray) -> list[np.ndarray]:
        return [pick.reduceat(values, starts) for pick in (np.minimum, np.maximum)]

    soonest_end, latest_end = extremes(layout.ends, keys)
    shallowest_key, deepest_key = extremes(layout.positions, keys)
    shallowest, deepest = (depth[:, None] for depth in extremes(layout.positions, queries))
    some = (keys <= last) & (start < latest_end) & (shallowest - deepest_key < window)
    whole = (keys + key_block - 1 <= start) & (last < soonest_end)
    whole &= deepest - shallowest_key < window
    kinds = 2 - some.astype(np.int8) - whole
    kinds = kinds.T if by_keys else kinds
    bounds = np.stack([3 + (kinds < kind).sum(1) for kind in range(3)], 1)
    return np.ascontiguousarray(np.hstack([bounds, kinds.argsort(1, kind="stable")]), np.int32)


@triton.jit
def _load_keys(
    k: tl.tensor, v: tl.tensor, key: tl.tensor, tokens: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """These tokens' keys and values, of the KV head that the program's query head reads."""
    rows, inside = key * KV_HEADS + tl.program_id(1) // (HEADS // KV_HEADS), key < tokens
    return load_heads(k, rows, inside, SIZE), load_heads(v, rows, inside, VALUE_SIZE)


@triton.jit
def _masked(
    scores: tl.tensor, query: tl.tensor, key: tl.tensor, tree: tl.tensor,
    window: tl.tensor, WINDOWED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    visible = (key <= query) & (query < tl.load(tree + 2 * key))
    if WINDOWED:
        visible &= tl.load(tree + 2 * query + 1) - tl.load(tree + 2 * key + 1) < window
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def _through_scores(
    weights: tl.tensor, scores: tl.tensor, d_weights: tl.tensor, means: tl.tensor,
    SOFTCAP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The gradient of the scaled products."""
    gradient = weights * (d_weights - means)
    if SOFTCAP > 0:
        tanh = tl.where(weights > 0, scores, 0.0) / (SOFTCAP * LOG2_E)
        gradient *= 1 - tanh * tanh
    return gradient


@triton.jit(do_not_specialize=_VARYING)
def _forward(
    out: tl.tensor, log_totals: tl.tensor,
    q: tl.tensor, k: tl.tensor, v: tl.tensor, tree: tl.tensor, lists: tl.tensor,
    stride: tl.tensor, tokens: tl.tensor, first: tl.tensor, window: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    SOFTCAP: tl.constexpr, WINDOWED: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    listed, head = lists + tl.program_id(0) * stride, tl.program_id(1)
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    rows, inside = row * HEADS + head, first + row < tokens
    queries = load_heads(q, rows, inside, SIZE)
    mixed, top, total = start_mixing(BLOCK, VALUE_SIZE)
    for partly in tl.static_range(2):
        for entry in range(tl.load(listed + partly), tl.load(listed + partly + 1)):
            key = tl.load(listed + entry) * STEP + tl.arange(0, STEP)
            keys, values = _load_keys(k, v, key, tokens, HEADS, KV_HEADS, SIZE, VALUE_SIZE)
            scores = scores_of(queries, tl.trans(keys), scale, SOFTCAP)
            if partly:
                scores = _masked(scores, first + row[:, None], key[None, :], tree, window, WINDOWED)
            mixed, top, total = mix_in(mixed, top, total, scores, values)
    mixed, log_total = finish_mixing(mixed, top, total)
    store_heads(out, rows, inside, mixed, VALUE_SIZE)
    tl.store(log_totals + head * (tokens - first) + row, log_total, inside)


@triton.jit(do_not_specialize=_VARYING)
def _backward_queries(
    d_q: tl.tensor, means: tl.tensor, d_out: tl.tensor, out: tl.tensor, log_totals: tl.tensor,
    q: tl.tensor, k: tl.tensor, v: tl.tensor, tree: tl.tensor, lists: tl.tensor,
    stride: tl.tensor, tokens: tl.tensor, first: tl.tensor, window: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    SOFTCAP: tl.constexpr, WINDOWED: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Also fills `means`: for each query, the weighted mean of its weights' gradients."""
    listed, head = lists + tl.program_id(0) * stride, tl.program_id(1)
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    rows, inside, place = row * HEADS + head, first + row < tokens, head * (tokens - first) + row
    queries, d_mixed = (
        load_heads(q, rows, inside, SIZE),
        load_heads(d_out, rows, inside, VALUE_SIZE),
    )
    mixed = load_heads(out, rows, inside, VALUE_SIZE)
    mean = tl.sum(mixed.to(tl.float32) * d_mixed.to(tl.float32), 1)
    tl.store(means + place, mean, inside)
    log_total = tl.load(log_totals + place, inside, 0.0)
    d_queries = tl.zeros((BLOCK, padded(SIZE)), tl.float32)
    for partly in tl.static_range(2):
        for entry in range(tl.load(listed + partly), tl.load(listed + partly + 1)):
            key = tl.load(listed + entry) * STEP + tl.arange(0, STEP)
            keys, values = _load_keys(k, v, key, tokens, HEADS, KV_HEADS, SIZE, VALUE_SIZE)
            scores = scores_of(queries, tl.trans(keys), scale, SOFTCAP)
            if partly:
                scores = _masked(scores, first + row[:, None], key[None, :], tree, window, WINDOWED)
            weights = tl.exp2(scores - log_total[:, None])
            d_weights = tl.dot(d_mixed, tl.trans(values), input_precision="ieee")
            d_scores = _through_scores(weights, scores, d_weights, mean[:, None], SOFTCAP)
            d_queries = add_product(d_queries, d_scores, keys)
    store_heads(d_q, rows, inside, d_queries * scale, SIZE)


@triton.jit(do_not_specialize=_VARYING)
def _backward_keys(
    d_k: tl.tensor, d_v: tl.tensor, means: tl.tensor, d_out: tl.tensor, log_totals: tl.tensor,
    q: tl.tensor, k: tl.tensor, v: tl.tensor, tree: tl.tensor, lists: tl.tensor,
    stride: tl.tensor, tokens: tl.tensor, first: tl.tensor, window: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    SOFTCAP: tl.constexpr, WINDOWED: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Here scores are [keys, queries]."""
    listed, head = lists + tl.program_id(0) * stride, tl.program_id(1)
    key = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    keys, values = _load_keys(k, v, key, tokens, HEADS, KV_HEADS, SIZE, VALUE_SIZE)
    d_keys = tl.zeros((BLOCK, padded(SIZE)), tl.float32)
    d_values = tl.zeros((BLOCK, padded(VALUE_SIZE)), tl.float32)
    for partly in tl.static_range(2):
        for entry in range(tl.load(listed + partly), tl.load(listed + partly + 1)):
            row = tl.load(listed + entry) * STEP + tl.arange(0, STEP)
            rows, inside = row * HEADS + head, first + row < tokens
            place, queries = head * (tokens - first) + row, load_heads(q, rows, inside, SIZE)
            scores = scores_of(keys, tl.trans(queries), scale, SOFTCAP)
            if partly:
                scores = _masked(scores, first + row[None, :], key[:, None], tree, window, WINDOWED)
            weights = tl.exp2(scores - tl.load(log_totals + place, inside, 0.0)[None, :])
            d_mixed = load_heads(d_out, rows, inside, VALUE_SIZE)
            d_values = add_product(d_values, weights, d_mixed)
            d_weights = tl.dot(values, tl.trans(d_mixed), input_precision="ieee")
            mean = tl.load(means + place, inside, 0.0)
            d_scores = _through_scores(weights, scores, d_weights, mean[None, :], SOFTCAP)
            d_keys = add_product(d_keys, d_scores, queries)
    store_heads(d_k, key * HEADS + head, key < tokens, d_keys * scale, SIZE)
    store_heads(d_v, key * HEADS + head, key < tokens, d_values, VALUE_SIZE)
