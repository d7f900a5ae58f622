"""Holds the KV cache, and runs the scheduler's spans through the model."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from strop.engine.pages import cached_tokens, pages_for
from strop.engine.scheduler import Span
from strop.kernels.layouts import PAGE, Attention, LayerCache, PagedLayout
from strop.model import Model

# Tokens x width x layers. A replay holds all its activations, and a larger pass gains little.
LARGEST_REPLAY, MOST_REPLAYS = 600_000, 12
FEWEST_PAGES = 32
RECORD_AFTER = 2  # passes of the same shape, so that weights are packed and the shape is common


class Pass(NamedTuple):
    """The inputs of one forward pass."""

    tokens: np.ndarray
    rows: np.ndarray  # those that give logits
    starts: np.ndarray
    positions: np.ndarray
    slots: np.ndarray
    pages: np.ndarray


class Runner:
    def __init__(self, model: Model, virtual: int) -> None:
        """In the cache, each sequence starts with `virtual` tokens."""
        self.model, self.virtual = model, virtual
        self.caches: dict[int, LayerCache] = {}
        self._shapes = _page_shapes(model)
        # Other paths run foreign code, which may depend on more than the tensors that it is given.
        self._record = model.kernels.record if model.decoder.name == "fused" else None
        self._token_size = model.network.get_input_embeddings().weight.shape[1] * len(self._shapes)
        self._replays: dict[tuple[int, ...], tuple[Pass, Callable[[], Tensor]]] = {}
        self._seen = Counter[tuple[int, ...]]()

    @property
    def page_bytes(self) -> int:
        values = sum(heads * PAGE * (key + value) for heads, key, value in self._shapes.values())
        return values * self.model.dtype.itemsize

    def allocate(self, pages: int) -> None:
        """On a CPU, a page takes memory only once it is written."""
        self.caches = {}
        self.forget_replays()
        for layer, (heads, key, value) in self._shapes.items() if pages else ():
            shapes = (heads, pages, key, PAGE), (heads, pages, PAGE, value)
            settings = {"dtype": self.model.dtype, "device": self.model.device}
            self.caches[layer] = LayerCache(*(torch.empty(shape, **settings) for shape in shapes))  # type: ignore[call-overload]

    def forget_replays(self) -> None:
        """They are bound to the caches, and to one version of the weights."""
        self._replays.clear()
        self._seen.clear()

    def logits(self, spans: list[Span], wanted: list[int]) -> Tensor:
        """Runs all spans. Returns the logits after the last `wanted` tokens of each.

        The next call may overwrite them.
        """
        inputs = _lay_out(spans, wanted, self.virtual)
        is_small = len(inputs.tokens) * self._token_size <= LARGEST_REPLAY
        if not (self._record and is_small) or inputs.positions.min() < self.virtual:
            return self._forward(inputs)
        shape = tuple(part.size for part in inputs)
        if shape in self._replays:
            held, replay = self._replays[shape] = self._replays.pop(shape)  # now the newest
            for target, part in zip(held, inputs, strict=True):
                target[...] = part
            return replay()
        self._seen[shape] += 1
        if self._seen[shape] <= RECORD_AFTER:
            return self._forward(inputs)
        if len(self._replays) == MOST_REPLAYS:
            del self._replays[oldest := next(iter(self._replays))], self._seen[oldest]
        logits, replay = self._record(partial(self._forward, inputs))
        self._replays[shape] = inputs, replay
        return logits

    def _forward(self, inputs: Pass) -> Tensor:
        layout = PagedLayout(inputs.starts, inputs.positions, inputs.slots, inputs.pages)
        stand_ins = np.flatnonzero(layout.positions < self.virtual)
        prefix = (
            self.model.prefix.past(self.model.dtype) if self.model.prefix and len(stand_ins) else {}
        )

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, how: Attention) -> Tensor:
            if prefix:
                k, v = k.clone(), v.clone()
                k[stand_ins], v[stand_ins] = (p[layout.positions[stand_ins]] for p in prefix[layer])
            return self.model.kernels.paged_attention(q, k, v, self.caches[layer], layout, how)

        hidden = self.model.hidden_states(inputs.tokens, inputs.positions, inputs.rows, attend)
        return self.model.head.logits(hidden)

    def copy_pages(self, copies: list[tuple[int, int]]) -> None:
        sources, targets = torch.tensor(copies, device=self.model.device).T
        for cache in self.caches.values():
            for part in cache:
                part.index_copy_(1, targets, part.index_select(1, sources))


def _lay_out(spans: list[Span], wanted: list[int], virtual: int) -> Pass:
    counts = np.array([span.end - span.start for span in spans])
    starts = np.concatenate([[0], counts.cumsum()])
    most_pages = max(FEWEST_PAGES, *(len(span.sequence.pages) for span in spans))
    pages = np.zeros((len(spans), 1 << (most_pages - 1).bit_length()), np.int64)  # few shapes
    for row, span in zip(pages, spans, strict=True):
        row[: len(span.sequence.pages)] = span.sequence.pages
    owners = np.repeat(np.arange(len(spans)), counts)
    positions = (
        np.arange(starts[-1]) + (np.array([span.start for span in spans]) - starts[:-1])[owners]
    )
    slots = pages[owners, positions // PAGE] * PAGE + positions % PAGE
    tokens = [token for span in spans for token in _tokens(span, virtual)]
    rows = [
        row
        for end, count in zip(starts[1:], wanted, strict=True)
        for row in range(end - count, end)
    ]
    return Pass(np.array(tokens), np.array(rows or [0]), starts, positions, slots, pages)


def _tokens(span: Span, virtual: int) -> list[int]:
    known = virtual + len(span.sequence.token_ids)
    own = cached_tokens(span.sequence, min(span.start, known), min(span.end, known), virtual)
    return own + span.guess[max(span.start - known, 0) : max(span.end - known, 0)]


@torch.no_grad()
def _page_shapes(model: Model) -> dict[int, tuple[int, int, int]]:
    """Each layer's KV heads, key size and padded value size, found by running one token."""
    shapes = {}

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, how: Attention) -> Tensor:
        shapes[layer] = k.shape[1], k.shape[2], pages_for(v.shape[2]) * PAGE
        return v.new_zeros(*q.shape[:2], v.shape[2])

    zero = np.zeros(1, np.int64)
    model.hidden_states(zero, zero, zero, attend)
    return shapes
