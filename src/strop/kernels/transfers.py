"""Copies between the host and a device that don't make the host wait for the device's queue."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    tensor = torch.as_tensor(values).contiguous()
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def start_reading(*tensors: Tensor) -> Callable[[], list[list[Any]]]:
    """The result gives their values. It waits for them, and not for work that was queued later."""
    if not tensors[0].is_cuda:
        return lambda: [tensor.tolist() for tensor in tensors]
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    copied = torch.cuda.current_stream(tensors[0].device).record_event()

    def read() -> list[list[Any]]:
        copied.synchronize()
        return [copy.tolist() for copy in copies]

    return read


class Uploads:
    """Arrays that all layers of a pass read. Each is made and sent once."""

    def __init__(self) -> None:
        self._sent: dict[Hashable, tuple[Callable[[], np.ndarray], Tensor]] = {}

    def get(self, key: Hashable, make: Callable[[], np.ndarray], device: torch.device) -> Tensor:
        if key not in self._sent:
            self._sent[key] = make, to_device(make(), device)
        return self._sent[key][1]

    def renew(self) -> None:
        """Makes them again, in the memory that a recorded pass reads."""
        for make, tensor in self._sent.values():
            tensor.copy_(to_device(make(), tensor.device))
