"""Several adapters on one copy of the base weights."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from strop.model.fused import FusedDecoder
from strop.model.model import Model
from strop.model.plugging import plugged_projections
from strop.model.projection import Projection


def share_weights(network: Any, lender: Model) -> None:
    """By value, since loading an adapter can change base weights, such as the embeddings."""
    network.shares_weights = lender.network.shares_weights = True
    theirs = dict(_plain_names(lender.network))
    for name, mine in _plain_names(network):
        other = theirs.get(name)
        if other is None or other.dtype != mine.dtype:
            continue
        if torch.equal(mine.data, other.data.to(mine.device)):
            mine.data = other.data


def shares_weights(model: Model) -> bool:
    return getattr(model.network, "shares_weights", False)


def drop_layouts(model: Model, head_only: bool = False) -> None:
    """Frees the packed and int8 copies, which for frozen weights outlast every version."""
    for projection in _projections(model):
        if not head_only or projection is model.head.project:
            projection._bases.clear()
            projection._adapted.clear()


def share_layouts(model: Model, lender: Model) -> None:
    theirs = {projection.identity: projection for projection in _projections(lender)}
    for projection in _projections(model):
        if other := theirs.get(projection.identity):
            projection.share_layouts(other)


def addresses(model: Model) -> list[int]:
    """Of all that a decoding pass reads. A recording of one holds for as long as they do."""
    derived = [address for part in _projections(model) for address in part.addresses()]
    return derived + [parameter.data_ptr() for parameter in model.network.parameters()]


def _plain_names(network: Any) -> Iterator[tuple[str, Tensor]]:
    for name, parameter in network.named_parameters():
        yield name.replace(".base_layer", "").replace(".token_adapter", ""), parameter


def _projections(model: Model) -> list[Projection]:
    layers = model.decoder.layers if isinstance(model.decoder, FusedDecoder) else []
    parts = [model.head.project, *(part for layer in layers for part in vars(layer).values())]
    parts += plugged_projections(model.network).values()
    return [part for part in parts if isinstance(part, Projection)]
