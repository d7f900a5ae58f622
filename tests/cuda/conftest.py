"""Under the interpreter, models get the GPU's kernels, and a stand-in for CUDA's graphs."""

from functools import partial
from types import SimpleNamespace

import pytest
from torch.utils._python_dispatch import _disable_current_modes

from devices import INTERPRETS, tuned_kernels
from strop.kernels.cpu.replay import record
from strop.kernels.cpu.scalars import RECORDED_CALLS
from strop.kernels.cuda.graphs import Graphs


def capture(_, forward):
    """Like a graph, it repeats torch's ops and the kernels on the same tensors, and no Python."""
    result, replay = record(forward, 0)
    assert replay.__name__ == "replay", "the pass reads a value on the host"
    return SimpleNamespace(replay=partial(replay, 0)), result


def launcher(kernel, grid):
    def launch(*arguments, **named):
        call = partial(kernel.run, *arguments, grid=grid, warmup=False, **named)
        if (calls := RECORDED_CALLS.get()) is not None:
            calls.append(call)
        with _disable_current_modes():
            call()

    return launch


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    if INTERPRETS:
        from triton.runtime.interpreter import InterpretedFunction

        monkeypatch.setattr("strop.model.loading.select_kernels", lambda *_: tuned_kernels())
        monkeypatch.setattr("strop.model.loading.tried", lambda kernels, *_: kernels)
        monkeypatch.setattr("strop.kernels.cuda.paged_attention.MOST_SPLITS", 1)  # for speed
        monkeypatch.setattr(Graphs, "_capture", capture)
        monkeypatch.setattr(InterpretedFunction, "__getitem__", launcher)
