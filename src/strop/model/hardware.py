"""Choices that depend on the machine."""

from pathlib import Path

import psutil
import torch

from strop.errors import StropError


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
        fast = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return torch.bfloat16 if fast else torch.float32


def free_memory(device: torch.device) -> int:
    """Bytes that this process can still allocate."""
    if device.type == "cuda":
        held = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + held
    free = psutil.virtual_memory().available
    container_limit = Path("/sys/fs/cgroup/memory.max")
    if container_limit.exists() and (limit := container_limit.read_text().strip()).isdecimal():
        free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return free
