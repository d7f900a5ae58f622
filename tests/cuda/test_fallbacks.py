import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from devices import DEVICE, DTYPES, tuned_kernels
from strop.kernels import Kernels, select_kernels
from strop.kernels.cuda.paged_attention import decoding_tasks
from strop.kernels.layouts import Attention, PagedLayout
from strop.kernels.trials import Sizes, tried

SIZES = Sizes(64, 2, 1, 16, 260, Attention(0.25))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_all_kernels_pass_the_check_at_load(dtype, capsys):
    kernels = tuned_kernels()
    assert tried(kernels, SIZES, DEVICE, dtype) == kernels
    assert not capsys.readouterr().err


def test_only_the_kernels_that_fail_give_way(capsys):
    def unbuilt(*_):
        raise RuntimeError("Failed to find C compiler")

    def wrong_backward(gate_up):
        right = Kernels().swiglu(gate_up)
        return 2 * right - right.detach()

    tuned = tuned_kernels()
    good = Kernels(name="cuda", sample=tuned.sample, record=tuned.record)
    broken = replace(good, paged_attention=unbuilt, swiglu=wrong_backward)
    assert tried(broken, SIZES, DEVICE, torch.float32) == replace(good, record=None)
    said = " ".join(capsys.readouterr().err.split())
    assert "paged_attention gives way to a slower one: Failed to find C compiler" in said
    assert "swiglu gives way to a slower one: it is 100.0% off" in said


def test_older_cards_and_systems_without_triton_get_the_references(monkeypatch, capsys):
    def kernels_on(capability):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        return select_kernels(torch.device("cuda"), torch.float16).name

    assert (kernels_on((7, 5)), kernels_on((8, 0))) == ("reference", "cuda")
    monkeypatch.setitem(sys.modules, "strop.kernels.cuda", None)
    assert kernels_on((8, 0)) == "reference"
    assert "for want of Triton" in capsys.readouterr().err


def test_a_groups_prompt_is_read_once():
    """Two groups of eight, which share two pages of examples and have three more each."""
    pages = np.zeros((16, 8), np.int64)
    pages[:, :2], pages[:8, 2:5], pages[8:, 2:5] = (1, 2), (3, 4, 5), (6, 7, 8)
    pages[:, 5] = np.arange(16) + 9
    tasks = decoding_tasks(PagedLayout.of([(170, 171)] * 16, pages), most=16)
    reads = [page for _, _, row, first, end, _ in tasks for page in pages[row, first:end]]
    assert np.bincount(reads).tolist() == [0, 2, 2] + [1] * 22
