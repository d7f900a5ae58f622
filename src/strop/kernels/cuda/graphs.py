"""Records a forward pass as a CUDA graph, which the host then starts with one call."""

import gc
from collections.abc import Callable
from weakref import WeakSet

import torch
from torch import Tensor

from strop.console import say
from strop.errors import first_line


class Graphs:
    """They share one pool of memory, so a result holds only until any of them runs again."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._is_broken = device, False
        self._graphs = WeakSet[torch.cuda.CUDAGraph]()

    def record(self, forward: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor]]:
        """Runs `forward`. Also returns a function that does so again, on the same memory."""
        result = forward()  # which compiles, and sends to the device, what a capture can't
        if self._is_broken:
            return result, forward
        try:
            graph, replayed = self._capture(forward)
        except RuntimeError as error:
            self._is_broken = True
            say(f"Decoding is slower, as it runs without CUDA graphs: {first_line(error)}")
            return result, forward

        def replay() -> Tensor:
            with torch.cuda.device_of(replayed):
                graph.replay()
            return replayed

        return result, replay

    def _capture(self, forward: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        earlier, collects = next(iter(self._graphs), None), gc.isenabled()
        gc.disable()  # freeing another graph would spoil this one
        try:
            with torch.cuda.device(self.device):
                graph, pool = torch.cuda.CUDAGraph(), earlier.pool() if earlier else None
                self._stream: torch.cuda.Stream = self._stream if earlier else torch.cuda.Stream()
                # A server's other threads may use the device meanwhile.
                with torch.cuda.graph(graph, pool, self._stream, "thread_local"):
                    result = forward()
        finally:
            if collects:
                gc.enable()
        self._graphs.add(graph)
        return graph, result
