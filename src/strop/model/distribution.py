"""Penalties and kept sets. The sampler and the trainer both use these, so they agree."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from strop.kernels.transfers import to_device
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
    *where, factor, shift = (
        to_device(np.concatenate(parts, dtype=kind), logits.device)
        for parts, kind in [(rows, "i8"), (tokens, "i8"), (factors, "f4"), (offsets, "f4")]
    )
    values = logits[*where]
    return logits.index_put(
        tuple(where), torch.where(values > 0, values / factor, values * factor) - shift
    )


def keep_likeliest(logits: Tensor, counts: np.ndarray, targets: Tensor) -> Tensor:
    """Restores the sampler's cut: each row keeps its `counts` likeliest tokens, and its target."""
    if not (is_cut := counts < logits.shape[1]).any():
        return logits
    counts = np.where(is_cut, counts, 1).astype(np.int64)
    last, cut = (to_device(part[:, None], logits.device) for part in (counts - 1, is_cut))
    dropped = (logits < logits.detach().topk(int(counts.max())).values.gather(1, last)) & cut
    return logits.masked_fill(dropped.scatter(1, targets[:, None], False), -torch.inf)
