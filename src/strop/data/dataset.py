"""Prepared rows, and the batches that they form."""

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np

from strop.data.conversation import Conversation
from strop.data.sample import Sample, make_sample
from strop.data.shelf import Shelf
from strop.options import DataOptions

PACKING_WINDOW = 1000
# What is kept in memory about each example.
FACTS = np.dtype(
    [
        ("entry", "i8"),  # its place on the shelf
        ("origin", "i4"),
        ("length", "i4"),  # of its longest sample
        ("tokens", "i4"),
        ("loss_tokens", "i4"),
        ("first_prompt", "u8"),  # hashes
        ("last_prompt", "u8"),
    ]
)


@dataclass
class AddedTokens:
    """Those of the tokenizer's added tokens that some rows hold."""

    read: set[int] = field(default_factory=set)
    written: set[int] = field(default_factory=set)  # they have loss


StoredSample = tuple[bytes, list[tuple[int, int]], bool | None]  # int32 ids, spans, preferred
# An example as it is stored: row, place, samples, target and conversation.
Entry = tuple[int, str, list[StoredSample], Any, Conversation | None]


@dataclass(frozen=True)
class Example:
    """A row, or a part of a long text."""

    row: int
    place: str
    samples: list[Sample]  # in RL, the prompt alone
    conversation: Conversation  # empty, unless the model is to answer it
    target: Any
    entry: int  # tells it apart from all other examples, held-out ones too


@dataclass(frozen=True)
class Dataset:
    shelf: Shelf[Entry]
    facts: np.ndarray  # FACTS, for each example in order
    limit: int
    fingerprint: str  # of all that a run learns from

    def __len__(self) -> int:
        return len(self.facts)

    def __getitem__(self, index: int) -> Example:
        entry = int(self.facts["entry"][index])
        row, place, stored, target, conversation = self.shelf[entry]
        samples = [
            make_sample(row, np.frombuffer(ids, np.int32), spans, side)
            for ids, spans, side in stored
        ]
        return Example(row, place, samples, conversation or Conversation([]), target, entry)

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    @property
    def longest(self) -> int:
        return int(self.facts["length"].max())


class Batches:
    """Epoch after epoch. An epoch's last batch may be short."""

    def __init__(self, data: Dataset, options: DataOptions) -> None:
        self.data, self.options = data, options
        self._packs: Sequence[Sequence[int]] | np.ndarray = np.arange(len(data))[:, None]
        if options.packing:
            self._packs = _pack(data.facts["length"].tolist(), data.limit)
        self.per_epoch = math.ceil(len(self._packs) / options.batch_size)
        self._epoch, self._order = -1, np.arange(len(self._packs))

    def __getitem__(self, number: int) -> list[Example]:
        epoch, within = divmod(number, self.per_epoch)
        if self.options.shuffle and epoch != self._epoch:
            random = np.random.default_rng([self.options.seed, epoch])
            self._epoch, self._order = epoch, random.permutation(len(self._packs))
        size = self.options.batch_size
        packs = (self._packs[pack] for pack in self._order[within * size : (within + 1) * size])
        return [self.data[index] for pack in packs for index in pack]

    def __iter__(self) -> Iterator[list[Example]]:
        return map(self.__getitem__, count())


def _pack(lengths: list[int], limit: int) -> list[list[int]]:
    """Each pack takes the longest of the nearby examples that still fit."""
    packs: list[list[int]] = []
    for start in range(0, len(lengths), PACKING_WINDOW):
        window = enumerate(lengths[start : start + PACKING_WINDOW], start=start)
        waiting = sorted((length, index) for index, length in window)
        while waiting:
            packs.append([])
            room = limit
            while fitting := bisect.bisect_right(waiting, (room, len(lengths))):
                length, index = waiting.pop(fitting - 1)
                packs[-1].append(index)
                room -= length
    return packs
