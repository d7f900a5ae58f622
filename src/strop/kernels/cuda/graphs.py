"""Records a forward pass as a CUDA graph, which the host then starts with one call."""

import gc
from collections.abc import Callable
from contextlib import ExitStack, suppress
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

    def record(
        self, forward: Callable[[], Tensor], _: int
    ) -> tuple[Tensor, Callable[[int], Tensor]]:
        result = forward()  # which compiles, and sends to the device, what a capture can't
        if self._is_broken:
            return result, lambda _: forward()
        try:
            graph, replayed = self._capture(forward)
        except RuntimeError as error:
            self._is_broken = True
            say(f"Decoding is slower, as it runs without CUDA graphs: {first_line(error)}")
            return result, lambda _: forward()

        def replay(_: int) -> Tensor:
            with torch.cuda.device_of(replayed):
                graph.replay()
            return replayed

        return result, replay

    def _capture(self, forward: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        with torch.cuda.device(self.device), ExitStack() as afterwards:
            if not (others := list(self._graphs)):  # a pool ends with its last graph
                self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
            if gc.isenabled():
                gc.disable()  # freeing another graph would spoil this one
                afterwards.callback(gc.enable)
            # After a failed capture, torch leaves its stream on, and its allocator in the pool.
            afterwards.callback(torch.cuda.set_stream, torch.cuda.current_stream())
            graph = torch.cuda.CUDAGraph()
            try:  # "thread_local" lets a server's other threads use the device meanwhile
                with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                    result = forward()
            except RuntimeError:
                with suppress(RuntimeError):
                    torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
                raise
        self._graphs = WeakSet([*others, graph])
        return graph, result
