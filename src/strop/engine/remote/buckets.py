"""An update's tensors, laid end to end and cut into buckets of bytes."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from strop.errors import StropError
from strop.options.rollout import BUCKET_BYTES

Entries = list[dict[str, Any]]  # each tensor's name, dtype and shape


def pack(tensors: Iterable[tuple[str, Tensor]]) -> tuple[Entries, list[Tensor]]:
    """Copies them to the host."""
    entries, buckets, used = Entries(), list[Tensor](), BUCKET_BYTES
    for name, tensor in tensors:
        dtype = str(tensor.dtype).removeprefix("torch.")
        entries.append({"name": name, "dtype": dtype, "shape": list(tensor.shape)})
        rest = tensor.detach().contiguous().view(-1).view(torch.uint8)
        while len(rest):
            if used == BUCKET_BYTES:
                buckets.append(torch.empty(BUCKET_BYTES, dtype=torch.uint8))
                used = 0
            count = min(len(rest), BUCKET_BYTES - used)
            buckets[-1][used : used + count] = rest[:count]
            rest, used = rest[count:], used + count
    return entries, [*buckets[:-1], *(last[:used] for last in buckets[-1:])]


def unpack(entries: Entries, next_bucket: Callable[[], Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Memory is taken for the bytes that have come, and not for those that are announced."""
    rest = torch.empty(0, dtype=torch.uint8)
    for entry in entries:
        dtype = getattr(torch, entry["dtype"])
        pieces, wanted = [], math.prod(entry["shape"]) * dtype.itemsize
        while wanted:
            rest = rest if len(rest) else next_bucket()
            pieces.append(rest[:wanted])
            rest, wanted = rest[wanted:], wanted - len(pieces[-1])
        whole = torch.cat(pieces).view(dtype) if pieces else torch.empty(0, dtype=dtype)
        yield entry["name"], whole.view(entry["shape"])
    if len(rest):
        raise StropError("The update has more bytes than its tensors take.")


def encode(bucket: Tensor) -> bytes:
    return save({"bytes": bucket})


def decode(body: bytes | bytearray) -> Tensor:
    try:
        bucket = load(bytes(body)).get("bytes")
    except (SafetensorError, KeyError, ValueError):
        bucket = None
    if bucket is None or bucket.dtype != torch.uint8 or bucket.dim() != 1:
        raise StropError("A bucket should be safetensors, with a uint8 vector called `bytes`.")
    return bucket
