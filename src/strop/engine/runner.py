"""Holds the KV cache, and runs the scheduler's spans through the model."""

import numpy as np
import torch
from torch import Tensor

from strop.engine.passes import Pass
from strop.engine.replays import GraphReplays, Replays
from strop.engine.scheduler import Span
from strop.kernels.layouts import Attention, LayerCache
from strop.kernels.transfers import to_device
from strop.model import Model


class Runner:
    def __init__(self, model: Model, virtual: int, most_sequences: int) -> None:
        """In the cache, each sequence starts with `virtual` tokens."""
        self.model, self.virtual, self.caches = model, virtual, _empty_caches(model)
        self.page_bytes = sum(cache.page_bytes for cache in self.caches.values())
        self.replays = GraphReplays(model) if model.kernels.name == "cuda" else Replays(model)
        self._expected = torch.zeros(most_sequences, dtype=torch.int64, device=model.device)

    def allocate(self, pages: int) -> None:
        for count in 0, pages:  # there may be no room for both the old pages and the new
            for cache in self.caches.values():
                cache.allocate(count)

    def expect(self, tokens: Tensor) -> None:
        """Those of the draw under way. The next pass takes them without the host."""
        self._expected[: len(tokens)] = tokens

    def logits(self, spans: list[Span], wanted: list[int]) -> Tensor:
        """Runs all spans. Returns the logits after the last `wanted` tokens of each."""
        inputs = Pass.of(spans, wanted, self.virtual)
        stand_ins = np.flatnonzero(inputs.layout.positions < self.virtual)
        if len(stand_ins):
            return self.model.head.logits(self._forward(inputs, stand_ins))
        return self.model.head.logits(self.replays.run(inputs, self._forward))

    def copy_pages(self, copies: list[tuple[int, int]]) -> None:
        sources, targets = to_device(np.array(copies), self.model.device).T
        for cache in self.caches.values():
            cache.copy_pages(sources, targets)

    def _forward(self, inputs: Pass, stand_ins: np.ndarray | None = None) -> Tensor:
        """The tokens at `stand_ins` get the keys and values of a learned prefix."""
        model, layout = self.model, inputs.layout
        prefix = model.prefix.past(model.dtype) if model.prefix and stand_ins is not None else {}

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, how: Attention) -> Tensor:
            if prefix:
                k, v = k.clone(), v.clone()
                k[stand_ins], v[stand_ins] = (p[layout.positions[stand_ins]] for p in prefix[layer])
            return model.kernels.paged_attention(q, k, v, self.caches[layer], layout, how)

        tokens, rows = (
            layout.uploads.get(name, array.view, model.device)
            for name, array in [("tokens", inputs.tokens), ("rows", inputs.rows)]
        )
        tokens = torch.where(tokens < 0, self._expected[(-1 - tokens).clamp(min=0)], tokens)
        return model.hidden_states(tokens, layout.sent("positions", model.device), rows, attend)


@torch.no_grad()
def _empty_caches(model: Model) -> dict[int, LayerCache]:
    """Each layer's sizes are found by running one token."""
    caches = {}

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, how: Attention) -> Tensor:
        caches[layer] = LayerCache(k.shape[1], k.shape[2], v.shape[2], model.dtype, model.device)
        return v.new_zeros(*q.shape[:2], v.shape[2])

    zero = np.zeros(1, np.int64)
    model.hidden_states(zero, zero, zero, attend)
    return caches
