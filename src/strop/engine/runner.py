"""Holds the KV cache, and runs the scheduler's spans through the model."""

import numpy as np
import torch
from torch import Tensor

from strop.engine.pages import cached_tokens, pages_for
from strop.engine.scheduler import Span
from strop.kernels.layouts import PAGE, Attention, LayerCache, PagedLayout
from strop.model import Model


class Runner:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.caches: dict[int, LayerCache] = {}
        self._shapes = _page_shapes(model)

    @property
    def page_bytes(self) -> int:
        values = sum(heads * PAGE * (key + value) for heads, key, value in self._shapes.values())
        return values * self.model.dtype.itemsize

    def allocate(self, pages: int) -> None:
        """On a CPU, a page takes memory only once it is written."""
        self.caches = {}
        for layer, (heads, key, value) in self._shapes.items() if pages else ():
            shapes = (heads, pages, key, PAGE), (heads, pages, PAGE, value)
            settings = {"dtype": self.model.dtype, "device": self.model.device}
            self.caches[layer] = LayerCache(*(torch.empty(shape, **settings) for shape in shapes))  # type: ignore[call-overload]

    def logits(self, spans: list[Span], wanted: list[int]) -> Tensor:
        """Runs all spans. Returns the logits after the last token of those that are `wanted`."""
        layout, virtual = _layout(spans), self.model.virtual_tokens
        stand_ins = np.flatnonzero(layout.positions < virtual)
        prefix = (
            self.model.prefix.past(self.model.dtype) if self.model.prefix and len(stand_ins) else {}
        )

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, how: Attention) -> Tensor:
            if prefix:
                k, v = k.clone(), v.clone()
                k[stand_ins], v[stand_ins] = (p[layout.positions[stand_ins]] for p in prefix[layer])
            return self.model.kernels.paged_attention(q, k, v, self.caches[layer], layout, how)

        tokens = np.array([token for span in spans for token in cached_tokens(*span, virtual)])
        rows = (layout.starts[1:] - 1)[wanted]
        return self.model.head.logits(
            self.model.hidden_states(tokens, layout.positions, rows, attend)
        )

    def copy_pages(self, copies: list[tuple[int, int]]) -> None:
        sources, targets = torch.tensor(copies, device=self.model.device).T
        for cache in self.caches.values():
            for part in cache:
                part.index_copy_(1, targets, part.index_select(1, sources))


def _layout(spans: list[Span]) -> PagedLayout:
    counts = np.array([span.end - span.start for span in spans])
    starts = np.concatenate([[0], counts.cumsum()])
    pages = np.zeros((len(spans), max(len(span.sequence.pages) for span in spans)), np.int64)
    for row, span in zip(pages, spans, strict=True):
        row[: len(span.sequence.pages)] = span.sequence.pages
    owners = np.repeat(np.arange(len(spans)), counts)
    positions = (
        np.arange(starts[-1]) + (np.array([span.start for span in spans]) - starts[:-1])[owners]
    )
    slots = pages[owners, positions // PAGE] * PAGE + positions % PAGE
    return PagedLayout(starts, positions, slots, pages)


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
