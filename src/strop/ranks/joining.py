"""Makes this process one of a job's ranks."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from strop.console import muted
from strop.errors import StropError
from strop.ranks.group import Ranks, is_agreed
from strop.ranks.variables import LAUNCHER, RANKS_ON_LOOPBACK


class Seat(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int
    meeting: str | tuple[str, int] = "env://"  # torch's `init_method`, or the first rank's address
    listener: int | None = None  # its socket there. Torch's own would listen on all interfaces.

    @staticmethod
    def from_launcher() -> "Seat":
        names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
        if missing := [name for name in names if name not in os.environ]:
            raise StropError(f"The launcher has set RANK, and must also set {missing[0]}.")
        rank, size, local_rank, local_size = (int(os.environ[name]) for name in names)
        return Seat(rank, size, local_rank, local_size)


@contextmanager
def joined(seat: Seat, device: str, timeout: float) -> Iterator[Ranks]:
    """Only the first rank speaks. A process group that exists already is used as it is."""
    if not dist.is_initialized():
        gpu = take_gpu(seat.local_rank, seat.local_size, device)
        _start_group(seat, gpu is not None, timedelta(seconds=timeout))
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if LAUNCHER.fullmatch(name)}
    try:
        with muted(seat.rank > 0):
            yield Ranks(*seat[:4])
    except BaseException as error:
        if not is_agreed(error):  # NCCL would wait for ranks that are waiting for this one
            atexit.unregister(_leave)
        raise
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
        os.environ.update(RANKS_ON_LOOPBACK | os.environ)
    backend = "cpu:gloo,cuda:nccl" if has_gpu else "gloo"
    if isinstance(seat.meeting, str):
        dist.init_process_group(backend, seat.meeting, timeout, seat.size, seat.rank)
    else:
        serves = seat.rank == 0
        store = dist.TCPStore(  # type: ignore[attr-defined]
            *seat.meeting, seat.size, serves, timeout, master_listen_fd=seat.listener
        )
        dist.init_process_group(backend, None, timeout, seat.size, seat.rank, store)
    atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
