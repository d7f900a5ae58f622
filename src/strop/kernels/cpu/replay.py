"""Records a forward pass as a list of kernel calls, as a CUDA graph does.

At a few tokens a step, the Python between kernels takes about as long as the kernels.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from strop.kernels.cpu.scalars import RECORDED_CALLS

_ALLOCATIONS = ("aten::empty", "aten::new_empty")
_DATA_DEPENDENT = {torch.Tag.data_dependent_output}


def record(forward: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor]]:
    """Runs `forward`. Also returns a function that does so again, on what its inputs then hold.

    That function reuses all memory, its result's included.
    """
    recorder = _Recorder()
    token = RECORDED_CALLS.set(recorder.calls)
    try:
        with recorder:
            result = forward()
    finally:
        RECORDED_CALLS.reset(token)

    def replay() -> Tensor:
        for call in recorder.calls:
            call()
        return result

    return result, forward if recorder.saw_values else replay


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], Any]] = []
        self.saw_values = False  # then Python may have chosen its way by them

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(op, *args, **(kwargs or {}))
        result, schema = call(), op._schema
        if _DATA_DEPENDENT.intersection(op.tags):
            self.saw_values = True
        elif schema.is_mutable:
            self.calls.append(call)
        elif not op.is_view and not schema.name.startswith(_ALLOCATIONS):
            self.calls.append(partial(_compute_into, tree_leaves(result), call))
        return result


def _compute_into(targets: list[Tensor], call: Callable[[], Any]) -> None:
    result = call()
    for target, value in zip(targets, [result] if len(targets) == 1 else result, strict=True):
        target.copy_(value)
