"""Single embedding rows that an adapter trains (PEFT's `trainable_token_indices`).

PEFT copies the whole matrix in each call. Here only the rows cost time.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from strop.kernels.transfers import to_device


class TokenRows(NamedTuple):
    base: Any  # the frozen layer
    tokens: list[int]
    rows: Tensor  # they replace the layer's own


def token_rows(layer: Any) -> TokenRows | None:
    if (adapter := getattr(layer, "token_adapter", None)) is None:
        return None
    ((name, rows),) = adapter.trainable_tokens_delta.items()
    return TokenRows(adapter.base_layer, list(adapter.token_indices[name]), rows)


def replace_logits(logits: Tensor, hidden: Tensor, trained: TokenRows) -> Tensor:
    own, tokens = (
        hidden.float() @ trained.rows.float().T,
        to_device(np.array(trained.tokens), logits.device),
    )
    if trained.base.bias is not None:
        own = own + trained.base.bias[tokens]
    return logits.index_copy_(1, tokens, own)


def embed_rows_directly(layer: Any) -> None:
    if trained := token_rows(layer):
        slots = torch.full((len(trained.base.weight),), -1, device=trained.rows.device)
        slots[trained.tokens] = torch.arange(len(trained.tokens), device=slots.device)
        layer.token_adapter.forward = partial(_embed, trained, slots)


def _embed(trained: TokenRows, slots: Tensor, token_ids: Tensor) -> Tensor:
    embedded, slot = trained.base(token_ids), slots[token_ids]
    own = torch.nn.functional.embedding(slot.clamp(min=0), trained.rows)
    own = own * getattr(trained.base, "embed_scale", 1)
    return torch.where(slot[..., None] >= 0, own.to(embedded.dtype), embedded)
