"""The ways for a bucket to travel beside its request: a process group, and CUDA IPC."""

import inspect
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from ipaddress import ip_address
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from strop.errors import StropError, first_line

dist: Any = torch.distributed  # its stubs leave out what is used here
_AS_HEX = "storage_handle", "event_handle"
_AS_THEY_ARE = (
    "tensor_offset",
    "storage_size_bytes",
    "storage_offset_bytes",
    "ref_counter_offset",
    "event_sync_required",
)


class TransportError(Exception):
    """Another attempt may succeed."""


@contextmanager
def _transporting() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise TransportError(f"The process group failed: {first_line(error)}") from None


def host_store(listener: socket.socket) -> tuple[object, int]:
    """Left to itself, the store would listen on every address."""
    host, port = listener.getsockname()[:2]
    with _transporting():
        store = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
    return store, port


class Group:
    """It stands apart from torch's default group, which the trainer's ranks may be using."""

    def __init__(
        self,
        rendezvous: tuple[str, int],
        own_address: str,
        rank: int,
        size: int,
        device: torch.device,
        seconds: float,
    ) -> None:
        self.device, timeout = device, timedelta(seconds=seconds)
        self._group: Any
        with _transporting():
            store = dist.TCPStore(*rendezvous, timeout=timeout)
            if device.type == "cuda":
                if ip_address(own_address).is_loopback and not dist.is_initialized():
                    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
                settings = dist.ProcessGroupNCCL.Options()
                settings._timeout = timeout
                self._group = dist.ProcessGroupNCCL(store, rank, size, settings)
                return
            # Otherwise only a variable of the whole process chooses gloo's address.
            settings = dist.ProcessGroupGloo._Options()
            settings._devices = [dist.ProcessGroupGloo.create_device(hostname=own_address)]
            settings._timeout = timeout
            self._group = dist.ProcessGroupGloo(store, rank, size, settings)

    def broadcast(self, bucket: Tensor) -> Tensor:
        """From rank 0."""
        with _transporting():
            self._group.broadcast([bucket := bucket.to(self.device)]).wait()
            if bucket.is_cuda:
                torch.cuda.current_stream(self.device).synchronize()
        return bucket

    def close(self) -> None:
        with suppress(RuntimeError):
            self._group.abort()


def gpu_of(device: torch.device) -> str | None:
    """Its UUID, since processes may number their GPUs differently."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def share(bucket: Tensor) -> dict[str, Any]:
    """A handle, as JSON, that is good for as long as this tensor on a GPU is kept."""
    parts = inspect.signature(rebuild_cuda_tensor).bind(*reduce_tensor(bucket)[1]).arguments
    return (
        {"gpu": gpu_of(bucket.device), "ref_counter_handle": parts["ref_counter_handle"].decode()}
        | {name: (parts[name] or b"").hex() for name in _AS_HEX}
        | {name: parts[name] for name in _AS_THEY_ARE}
    )


def open_handle(handle: dict[str, Any], size: int) -> Tensor:
    """A copy, so that the trainer may free its own as soon as it has an answer."""
    gpus = [gpu_of(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]
    if handle["gpu"] not in gpus:
        raise StropError("weight_transport ipc needs a server that can see the trainer's GPU.")
    if handle["tensor_offset"] + size > handle["storage_size_bytes"]:
        raise StropError("The bucket does not fit in the memory that its handle names.")
    shared = rebuild_cuda_tensor(
        tensor_cls=Tensor,
        tensor_size=(size,),
        tensor_stride=(1,),
        storage_cls=torch.storage.TypedStorage,
        dtype=torch.uint8,
        storage_device=gpus.index(handle["gpu"]),
        requires_grad=False,
        ref_counter_handle=handle["ref_counter_handle"].encode(),
        **{name: bytes.fromhex(handle[name]) for name in _AS_HEX},
        **{name: handle[name] for name in _AS_THEY_ARE},
    )
    copy = shared.clone()
    torch.cuda.synchronize(copy.device)
    return copy
