from typing import Any

import torch
from torch import Tensor


def launch(
    kernel: Any, grid: tuple[int, ...], first: Tensor, /, *others: Any, **named: Any
) -> None:
    """On the device of the first argument. Triton would take the thread's current one."""
    assert all(x.is_contiguous() for x in (first, *others) if isinstance(x, Tensor))
    with torch.cuda.device_of(first):
        kernel[grid](first, *others, **named, enable_fp_fusion=True)


def blocks(count: int, size: int) -> int:
    return -(-count // size)
