"""Who attends to whom. A layout is prepared once per forward pass, and read by every layer."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from strop.kernels.transfers import Uploads, to_device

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
    uploads: Uploads = field(default_factory=Uploads, repr=False)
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
                to_device(keys[used], device),
                to_device(visible[:, used], device),
            )
        return self._masks[start, window]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def power_of_two(count: int, least: int = 1) -> int:
    """The next one up."""
    return max(1 << (count - 1).bit_length(), least)


def stored_value_size(size: int) -> int:
    """A multiple of the widest strip that a CPU kernel reads."""
    return size + -size % 32


class LayerCache:
    """One layer's pages. On a CPU, a page takes memory only once it is written."""

    keys: Tensor  # [heads, pages, size, PAGE]: transposed, so that scores are a plain product
    values: Tensor  # [heads, pages, PAGE, stored value size]

    def __init__(
        self, heads: int, key_size: int, value_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._heads, self._sizes = heads, (key_size, stored_value_size(value_size))
        self._empty = partial(torch.empty, dtype=dtype, device=device)
        self.page_bytes = heads * PAGE * sum(self._sizes) * dtype.itemsize
        # Of the keys and the values, and then the number of pages. This tensor never moves.
        self.addresses = torch.zeros(3, dtype=torch.int64, device=device)
        self.allocate(0)

    def allocate(self, pages: int) -> None:
        self.keys = self._empty(self._heads, pages, self._sizes[0], PAGE)
        self.values = self._empty(self._heads, pages, PAGE, self._sizes[1])
        self.addresses.copy_(torch.tensor([self.keys.data_ptr(), self.values.data_ptr(), pages]))

    def copy_pages(self, sources: Tensor, targets: Tensor) -> None:
        for part in self.keys, self.values:
            part.index_copy_(1, targets, part.index_select(1, sources))


@dataclass
class PagedLayout:
    """The new tokens of several sequences, laid end to end."""

    starts: np.ndarray  # [sequences + 1] where each sequence's new tokens begin
    positions: np.ndarray  # [tokens]
    slots: np.ndarray  # [tokens] page * PAGE + offset, where a token's key and value go, or -1
    pages: np.ndarray  # [sequences, most pages], padded with 0
    uploads: Uploads = field(default_factory=Uploads, repr=False)
    _batches: list[tuple[Tensor, ...]] = field(default_factory=list, repr=False)

    @classmethod
    def of(cls, spans: Sequence[tuple[int, int]], pages: np.ndarray) -> Self:
        """From the first and the end position of each sequence's new tokens."""
        firsts, ends = np.array(spans).T
        starts = np.concatenate([[0], (ends - firsts).cumsum()])
        owners = np.repeat(np.arange(len(spans)), ends - firsts)
        positions = np.arange(starts[-1]) + (firsts - starts[:-1])[owners]
        slots = pages[owners, positions // PAGE] * PAGE + positions % PAGE
        return cls(starts, positions, slots, pages)

    def sent(self, name: str, device: torch.device) -> Tensor:
        """The array of that name, on the device."""
        array = getattr(self, name)
        return self.uploads.get(name, lambda: array, device)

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
                self._batches.append(tuple(to_device(part, device) for part in arrays))
        return self._batches
