"""How buckets reach a replica, by each transport."""

import socket
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from strop.engine.remote.buckets import decode, unpack
from strop.engine.remote.transports import Group, TransportError, host_store, open_handle
from strop.server.rollout.fields import BucketFields, Entry

GROUP_SECONDS = 30  # the trainer starts its side before it asks for this one


class Receiver:
    def __init__(self, rank: int, count: int, device: torch.device) -> None:
        self._rank, self._count, self._device = rank, count, device
        self._store: object = None
        self._group: Group | None = None

    def tensors(
        self, entries: list[Entry], next_bucket: Callable[[], bytearray | BucketFields]
    ) -> Iterator[tuple[str, Tensor]]:
        return unpack([e.model_dump() for e in entries], lambda: self._receive(next_bucket()))

    def open_group(self, host: str) -> int:
        """The trainer comes here, so the server never calls an address from a request."""
        self.leave_group()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._store, port = host_store(socket.create_server((host, 0), family=family))
        return port

    def join_group(self, host: str, port: int, backend: str) -> None:
        place = 1 + self._rank, 1 + self._count  # the trainer is rank 0
        device = self._device if backend == "nccl" else torch.device("cpu")
        self._group = Group((host, port), host, *place, device, GROUP_SECONDS)

    def leave_group(self) -> None:
        if self._group:
            self._group.close()
        self._group = self._store = None

    def _receive(self, bucket: bytearray | BucketFields) -> Tensor:
        if not isinstance(bucket, BucketFields):
            return decode(bucket)
        if bucket.handle:
            return open_handle(bucket.handle.model_dump(), bucket.size)
        if not self._group:
            raise TransportError("There is no process group to broadcast in.")
        room = torch.empty(bucket.size, dtype=torch.uint8, device=self._group.device)
        return self._group.broadcast(room)
