"""Records a forward pass as a list of kernel calls, as a CUDA graph does.

At a few tokens a step, the Python between kernels takes about as long as the kernels.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from strop.kernels.buffers import RECORDED_CALLS
from strop.kernels.cpu.scalars import Array

_ALLOCATIONS = ("aten::empty", "aten::new_empty")
_DATA_DEPENDENT = {torch.Tag.data_dependent_output}


def record(forward: Callable[[], Tensor], rows: int) -> tuple[Tensor, Callable[[int], Tensor]]:
    recorder = _Recorder()
    token = RECORDED_CALLS.set(recorder.calls)
    try:
        with recorder:
            result = forward()
    finally:
        RECORDED_CALLS.reset(token)
    recorder.scratch.pop(_address(result), None)
    if recorder.saw_values:
        return result, lambda _: forward()
    calls, buffers = _sharing_memory(recorder.calls, set(recorder.scratch))

    @lru_cache(1)
    def calls_for(wanted: int) -> list[partial[Any]]:
        """A kernel does as many rows as its arrays have."""
        cut = {id(array): array[:wanted] for array in buffers if len(array) == rows}
        return [partial(c.func, *[cut.get(id(a), a) for a in c.args], **c.keywords) for c in calls]

    def replay(wanted: int) -> Tensor:
        for call in calls_for(wanted):
            call()
        return result

    return result, replay


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[partial[Any]] = []
        self.scratch: dict[int, Tensor] = {}  # by address: new tensors that only kernels use
        self.saw_values = False  # then Python may have chosen its way by them

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(op, *args, **(kwargs or {}))
        result, schema = call(), op._schema
        if schema.name.startswith(_ALLOCATIONS):
            self.scratch[_address(result)] = result
        elif not op.is_view or not isinstance(result, Tensor) or result.storage_offset():
            for tensor in tree_leaves((args, kwargs)):
                if isinstance(tensor, Tensor):
                    self.scratch.pop(_address(tensor), None)
            self.saw_values |= bool(_DATA_DEPENDENT.intersection(op.tags))
            if schema.is_mutable:
                self.calls.append(call)
            elif not op.is_view and not self.saw_values:
                self.calls.append(partial(_compute_into, tree_leaves(result), call))
        return result


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _sharing_memory(
    calls: list[partial[Any]], scratch: set[int]
) -> tuple[list[partial[Any]], list[Array]]:
    """A scratch array takes the place of one that is done with, so that they stay in the cache.

    Also returns the scratch arrays that the new calls have.
    """
    places = [[a.ctypes.data if isinstance(a, np.ndarray) else -1 for a in c.args] for c in calls]
    last_use = {place: number for number, some in enumerate(places) for place in some}
    spare: dict[int, list[Array]] = defaultdict(list)
    taken: dict[int, Array] = {}
    shared, buffers = [], []
    for number, (call, some) in enumerate(zip(calls, places, strict=True)):
        arguments = list(call.args)
        for index, (array, place) in enumerate(zip(call.args, some, strict=True)):
            if place in scratch:
                if place not in taken:
                    taken[place] = spare[array.nbytes].pop() if spare[array.nbytes] else array
                arguments[index] = np.ndarray(array.shape, array.dtype, taken[place])
                buffers.append(arguments[index])
        for place in scratch.intersection(some):
            if last_use[place] == number:
                spare[taken[place].nbytes].append(taken[place])
        shared.append(partial(call.func, *arguments, **call.keywords))
    return shared, buffers


def _compute_into(targets: list[Tensor], call: Callable[[], Any]) -> None:
    result = call()
    for target, value in zip(targets, [result] if len(targets) == 1 else result, strict=True):
        target.copy_(value)
