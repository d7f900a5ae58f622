"""Makes this process one of a job's ranks."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from strop.console import muted
from strop.errors import StropError
from strop.ranks.group import Ranks

# A process that the job starts, such as vLLM's, would take itself for a rank if it saw these.
_LAUNCH = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_")


class Seat(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int
    meeting: str | tuple[str, int] = "env://"  # torch's `init_method`, or the first rank's address
    listener: int | None = None  # its socket there. Torch's own would listen on all interfaces.

    @staticmethod
    def from_launcher() -> "Seat":
        rank, size = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE"))
        local_rank = int(os.environ.get("LOCAL_RANK", rank))
        return Seat(rank, size, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", size)))


@contextmanager
def joined(seat: Seat, device: str, timeout: float) -> Iterator[Ranks]:
    """Only the first rank speaks. A process group that exists already is used as it is."""
    if not dist.is_initialized():
        gpu = take_gpu(seat.local_rank, seat.local_size, device)
        _start_group(seat, gpu is not None, timedelta(seconds=timeout))
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(_LAUNCH)}
    try:
        with muted(seat.rank > 0):
            yield Ranks(*seat[:4], _side_group())
    finally:
        os.environ.update(hidden)


def take_gpu(local_rank: int, local_size: int, device: str, width: int = 1) -> int | None:
    """The first of the rank's `width` GPUs, which `cuda` then stands for. None on the CPU."""
    count = torch.cuda.device_count()
    if device == "cpu" or (device == "auto" and not count):
        return None
    if device not in ("auto", "cuda"):
        raise StropError(
            f"Several ranks can't share the device {device}. Use cpu or cuda, and choose GPUs "
            "with CUDA_VISIBLE_DEVICES."
        )
    if local_size * width > count:
        each = f" that need {width} each" * (width > 1)
        raise StropError(
            f"This machine has {count} GPUs for {local_size} ranks{each}. Start fewer."
        )
    torch.cuda.set_device(local_rank * width)
    return local_rank * width


def _start_group(seat: Seat, has_gpu: bool, timeout: timedelta) -> None:
    if seat.local_size == seat.size:
        for name in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
            os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    backend = "cpu:gloo,cuda:nccl" if has_gpu else "gloo"
    if isinstance(seat.meeting, str):
        dist.init_process_group(backend, seat.meeting, timeout, seat.size, seat.rank)
    else:
        serves = seat.rank == 0
        store = dist.TCPStore(  # type: ignore[attr-defined]
            *seat.meeting, seat.size, serves, timeout, master_listen_fd=seat.listener
        )
        dist.init_process_group(backend, None, timeout, seat.size, seat.rank, store)
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


@cache
def _side_group() -> Any:
    return dist.new_group(backend="gloo")
