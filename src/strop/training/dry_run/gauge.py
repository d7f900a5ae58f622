"""Watches how much of a device's memory this process holds."""

import threading
from typing import Self

import psutil
import torch

from strop.model.hardware import free_memory

SECONDS_BETWEEN_LOOKS = 0.01


class Gauge:
    """The system's own high-water mark would include all that a Python caller did before."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._process, self._is_over = device, psutil.Process(), threading.Event()
        self.available = free_memory(device) + self.held()
        self.restart()

    def __enter__(self) -> Self:
        if self.device.type != "cuda":
            threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()

    def held(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.memory_allocated(self.device)
        if self.device.type == "mps":
            return torch.mps.driver_allocated_memory()
        return self._process.memory_info().rss

    def peak(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        return max(self._highest, self.held())

    def restart(self) -> None:
        self._highest = 0
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)

    def _watch(self) -> None:
        while not self._is_over.wait(SECONDS_BETWEEN_LOOKS):
            self._highest = self.peak()
