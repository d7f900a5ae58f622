"""Penalties and kept sets. The sampler and the trainer both use these, so they agree."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from strop.options import SamplingOptions


class History(NamedTuple):
    """What comes before one row of logits."""

    options: SamplingOptions
    token_ids: np.ndarray
    prompt_length: int


def penalize(logits: Tensor, histories: Sequence[History | None], stop_ids: list[int]) -> Tensor:
    """Applies the penalties and the minimum length to each row that has a history."""
    if not any(histories):
        return logits
    rows, tokens, factors, offsets = [], [], [], []
    for row, history in enumerate(histories):
        if history is None:
            continue
        options, token_ids, prompt_length = history
        too_short = len(token_ids) - prompt_length < options.min_new_tokens
        banned = np.array(stop_ids if too_short else [], np.int64)
        seen, which = np.unique(np.concatenate([token_ids, banned]), return_inverse=True)
        counts = np.bincount(which[prompt_length : len(token_ids)], minlength=len(seen))
        offset = counts * options.frequency_penalty + (counts > 0) * float(options.presence_penalty)
        offset[which[len(token_ids) :]] = np.inf
        rows.append(np.full(len(seen), row))
        tokens.append(seen)
        factors.append(np.full(len(seen), options.repetition_penalty))
        offsets.append(offset)
    where = tuple(
        torch.from_numpy(np.concatenate(part)).to(logits.device) for part in (rows, tokens)
    )
    factor, shift = (
        torch.from_numpy(np.concatenate(part)).to(logits) for part in (factors, offsets)
    )
    values = logits[where]
    return logits.index_put(
        where, torch.where(values > 0, values / factor, values * factor) - shift
    )


def keep_likeliest(logits: Tensor, counts: Tensor, targets: Tensor) -> Tensor:
    """Restores the sampler's cut: each row keeps its `counts` likeliest tokens, and its target."""
    cut = counts < logits.shape[1]
    if not cut.any():
        return logits
    counts = torch.where(cut, counts, 1)
    floors = logits.detach().topk(int(counts.max())).values.gather(1, counts[:, None] - 1)
    dropped = (logits < floors) & cut[:, None]
    return logits.masked_fill(dropped.scatter(1, targets[:, None], False), -torch.inf)
