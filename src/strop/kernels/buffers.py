"""Memory for kernels' results."""

import math
from collections.abc import Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

CACHE_LINE, LARGE = 64, 2**16  # bytes
RECORDED_CALLS = ContextVar[list[partial[Any]] | None]("recorded_calls", default=None)


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, less the holes that it leaves in a CPU's heap.

    torch asks glibc for aligned memory, and such a request does not fit a freed block of its own
    size. In training, the holes would take a quarter of the memory. NumPy asks for plain memory.
    """
    count = math.prod(shape)
    size = count * dtype.itemsize
    # A recording has to see each allocation.
    if size < LARGE or device.type != "cpu" or RECORDED_CALLS.get() is not None:
        return torch.empty(shape, dtype=dtype, device=device)
    block = np.empty(size + CACHE_LINE, np.uint8)
    offset = -block.ctypes.data % CACHE_LINE
    return torch.frombuffer(block, dtype=dtype, count=count, offset=offset).resize_(shape)


def empty_like(like: Tensor, *shape: int) -> Tensor:
    """Contiguous, and of another shape if one is given."""
    return empty(shape or like.shape, like.dtype, like.device)
