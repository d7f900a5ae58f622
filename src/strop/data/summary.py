"""What a person wants to see of prepared data, before training on it."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby, islice
from typing import TYPE_CHECKING

import numpy as np

from strop.data.dataset import Batches, Dataset
from strop.data.sample import Sample
from strop.options import DataOptions
from strop.stream.tree import distinct_tokens, in_tree_order

if TYPE_CHECKING:
    from strop.data.renderer import Renderer

SHOWN_ROWS, SAMPLED_BATCHES, BINS = 3, 200, 10


@dataclass(frozen=True)
class ShownSample:
    place: str
    preferred: bool | None
    pieces: list[tuple[str, bool]]  # text, and whether it has loss


@dataclass(frozen=True)
class Summary:
    samples: list[ShownSample]  # of the first rows, and of each dataset's first
    histogram: list[tuple[int, int, int]]  # the least and most tokens, and the rows between them
    rows: int
    longest: int
    tokens: int
    loss_tokens: int
    saved_share: float  # of the tokens, by prefix sharing


def summarize(data: Dataset, renderer: Renderer, options: DataOptions) -> Summary:
    _, firsts = np.unique(data.facts["origin"], return_index=True)
    shown = (data[i] for i in sorted({*range(min(SHOWN_ROWS, len(data))), *firsts.tolist()}))
    return Summary(
        [ShownSample(e.place, s.preferred, _pieces(s, renderer)) for e in shown for s in e.samples],
        _histogram(data.facts["length"]),
        len(data),
        int(data.longest),
        int(data.facts["tokens"].sum()),
        int(data.facts["loss_tokens"].sum()),
        _saved_share(Batches(data, options)),
    )


def _pieces(sample: Sample, renderer: Renderer) -> list[tuple[str, bool]]:
    tokens = zip(sample.token_ids.tolist(), (sample.weights != 0).tolist(), strict=True)
    return [
        (renderer.decode([token for token, _ in run], special=True), trained)
        for trained, run in groupby(tokens, key=lambda token: token[1])
    ]


def _histogram(lengths: np.ndarray) -> list[tuple[int, int, int]]:
    least = int(lengths.min())
    width = (int(lengths.max()) - least) // BINS + 1
    counts = enumerate(np.bincount((lengths - least) // width).tolist())
    return [(least + i * width, least + (i + 1) * width - 1, count) for i, count in counts]


def _saved_share(batches: Batches) -> float:
    alone = shared = 0
    for batch in islice(batches, min(batches.per_epoch, SAMPLED_BATCHES)):
        samples = in_tree_order([sample for example in batch for sample in example.samples])
        alone += sum(len(sample.inputs) for sample in samples)
        shared += distinct_tokens(samples)
    return float(1 - shared / alone)
