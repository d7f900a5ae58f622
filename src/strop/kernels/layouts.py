"""Who attends to whom. A layout is prepared once per forward pass, and read by every layer."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

PAGE = 32  # tokens per page of keys and values
NO_WINDOW = 2**30


class Attention(NamedTuple):
    """One layer's settings."""

    scale: float
    window: int = NO_WINDOW  # a token sees itself and `window - 1` before it
    softcap: float = 0.0


@dataclass
class TreeLayout:
    """A prefix tree in depth-first order: token j is an ancestor of i when j <= i < ends[j]."""

    positions: np.ndarray  # [tokens] depth in the tree
    ends: np.ndarray  # [tokens] index just past the token's last descendant
    _masks: dict[tuple[int, int], tuple[Tensor, Tensor]] = field(default_factory=dict, repr=False)

    def visible_keys(
        self, start: int, count: int, window: int, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        """The keys that any of `count` queries from `start` sees, and a [queries, keys] mask."""
        if (start, window) not in self._masks:
            queries = np.arange(start, min(start + count, len(self.ends)))[:, None]
            keys = np.flatnonzero(self.ends[: start + count] > start)
            visible = (keys <= queries) & (queries < self.ends[keys])
            visible &= self.positions[queries] - self.positions[keys] < window
            used = visible.any(0)
            self._masks[start, window] = (
                torch.from_numpy(keys[used]).to(device),
                torch.from_numpy(visible[:, used]).to(device),
            )
        return self._masks[start, window]


class LayerCache(NamedTuple):
    keys: Tensor  # [heads, pages, size, PAGE]: transposed, so that scores are a plain product
    values: Tensor  # [heads, pages, PAGE, size rounded up to a multiple of PAGE]


@dataclass
class PagedLayout:
    """The new tokens of several sequences, laid end to end."""

    starts: np.ndarray  # [sequences + 1] where each sequence's new tokens begin
    positions: np.ndarray  # [tokens]
    slots: np.ndarray  # [tokens] page * PAGE + offset, where each token's key and value go
    pages: np.ndarray  # [sequences, most pages], padded with 0
    _batches: list[tuple[Tensor, ...]] = field(default_factory=list, repr=False)

    def batches(self, device: torch.device) -> list[tuple[Tensor, ...]]:
        """(token rows, pages, positions) for each set of sequences with equally many new tokens."""
        if not self._batches:
            by_count = defaultdict(list)
            for sequence, count in enumerate(np.diff(self.starts)):
                by_count[count].append(sequence)
            for count, sequences in by_count.items():
                rows = self.starts[sequences, None] + np.arange(count)
                positions = self.positions[rows]
                pages = self.pages[sequences, : positions.max() // PAGE + 1]
                arrays = rows, pages, positions
                self._batches.append(tuple(torch.from_numpy(part).to(device) for part in arrays))
        return self._batches
