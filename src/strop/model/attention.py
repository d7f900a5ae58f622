"""How a decoder's layers reach keys and values, and the version of it that training uses."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from strop.kernels import Kernels
from strop.kernels.layouts import NO_WINDOW, Attention, TreeLayout
from strop.stream import Stream

Past = dict[int, tuple[Tensor, Tensor]]  # each layer's keys and values for a prefix


class Attend(Protocol):
    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, how: Attention) -> Tensor:
        """All tensors are [tokens, heads, size]."""


class AttendToAncestors:
    """Attention within a Stream, and to the prefix that precedes all of it."""

    def __init__(
        self, stream: Stream, kernels: Kernels, past: Past | None = None, virtual: int = 0
    ) -> None:
        """`past` starts with the keys and values of `virtual` tokens that no sample has."""
        before = int(stream.positions[0]) + virtual
        positions = np.concatenate([np.arange(before), stream.positions + virtual])
        ends = np.concatenate([np.full(before, len(positions)), stream.ends + before])
        self.layout, self.kernels, self.past = TreeLayout(positions, ends), kernels, past
        self.recorded: Past | None = None  # set to {} to collect the keys and values

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, how: Attention) -> Tensor:
        if self.past:
            past_k, past_v = self.past[layer]
            k, v = torch.cat([past_k, k]), torch.cat([past_v, v])
        if self.recorded is not None:
            self.recorded[layer] = k, v
        return self.kernels.tree_attention(q, k, v, self.layout, how)


def window_of(config: Any, layer: int) -> int:
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[layer] != "sliding_attention":
        return NO_WINDOW
    return getattr(config, "sliding_window", None) or NO_WINDOW
