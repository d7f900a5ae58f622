"""Choices that depend on the machine."""

from pathlib import Path

import psutil
import torch

from strop.errors import StropError
from strop.kernels import has_bfloat16_cores


def choose_device(name: str) -> torch.device:
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if name == "auto":
        name = next((kind for kind, count in counts.items() if count), "cpu")
    device = torch.device(name)
    if device.type != "cpu" and (device.index or 0) >= counts[device.type]:
        raise StropError(f"The device {name} is not available on this machine.")
    return device


def fastest_dtype(device: torch.device, fused: bool) -> torch.dtype:
    """Without bf16 instructions, only the fused path has fast bf16 products."""
    if device.type == "cpu":
        from strop.kernels.cpu.matmul import has_fast_bfloat16, has_native_bfloat16

        fast = has_fast_bfloat16() if fused else has_native_bfloat16()
    else:
        fast = device.type == "cuda" and has_bfloat16_cores(device)
    return torch.bfloat16 if fast else torch.float32


def free_memory(device: torch.device) -> int:
    """Bytes that this process can still allocate."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device.index))
        within_reach = min(free + torch.cuda.memory_reserved(device), allowed)
        return within_reach - torch.cuda.memory_allocated(device)
    free = psutil.virtual_memory().available
    container_limit = Path("/sys/fs/cgroup/memory.max")
    if container_limit.exists() and (limit := container_limit.read_text().strip()).isdecimal():
        free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return free


def give_memory_back() -> None:
    """What torch keeps for reuse is lost to other processes, and to blocks of other sizes."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
