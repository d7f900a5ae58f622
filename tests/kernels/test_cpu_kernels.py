"""What only the CPU's kernels have. `test_ops.py` has what all have."""

import pytest
import torch

from strop.kernels.cpu import cpu_kernels
from strop.kernels.cpu.matmul import OneDnnMatrix, has_native_bfloat16
from strop.kernels.cpu.panels import PanelMatrix

TUNED = cpu_kernels()


@pytest.mark.skipif(not has_native_bfloat16(), reason="oneDNN needs bf16 instructions")
@pytest.mark.parametrize("rows", [1, 70])
def test_onednn_matrix(rows):
    x, weight = torch.randn(rows, 1700).bfloat16(), torch.randn(50, 1700).bfloat16()
    exact = x.double() @ weight.double().T
    assert (OneDnnMatrix(weight)(x).double() - exact).norm() <= 2**-8 * exact.norm()


def test_a_replay_follows_its_inputs():
    x, norm, matrix = torch.randn(3, 8), torch.randn(8), PanelMatrix(torch.randn(5, 8))

    def forward():
        return matrix(TUNED.add_rms_norm(x.T.contiguous().T + 1, None, norm, 1e-5)[0]).mul_(2)[1:]

    def branching():
        return x + 1 if x.sum() > 0 else x - 1

    with torch.no_grad():
        for function in (forward, branching):
            replay = TUNED.record(function, 3)[1]
            for sign in (1, -1):
                x.copy_(sign * torch.rand(3, 8))
                assert torch.equal(replay(3), function())


@pytest.mark.parametrize("int8", [False, True])
def test_a_replay_reuses_memory_and_can_do_fewer_rows(int8):
    x, norm = torch.randn(8, 64).bfloat16(), torch.randn(64).bfloat16()
    matrix = PanelMatrix(torch.randn(64, 64).bfloat16() / 8, int8)

    def forward():
        hidden, residual = x, None
        for _ in range(4):  # the residual outlives arrays that are made after it
            hidden, residual = TUNED.add_rms_norm(matrix(matrix(hidden)), residual, norm, 1e-5)
        return hidden

    with torch.no_grad():
        replay = TUNED.record(forward, 8)[1]
        for rows in 8, 5, 1, 8:
            x.normal_()
            assert torch.equal(replay(rows)[:rows], forward()[:rows])


@pytest.mark.parametrize("scale", [0, 1e-30, 1, 1e30])
@pytest.mark.parametrize("kind", ["normal", "parallel", "outlier"])
def test_integer_products_are_as_precise_as_bfloat16(kind, scale):
    """Parallel vectors give the largest sums, and an outlier the coarsest steps."""
    x, weight = torch.randn(8, 3000), torch.randn(64, 3000)
    if kind == "parallel":
        x, weight = torch.ones_like(x), -torch.ones_like(weight)
    if kind == "outlier":
        x[:, 7] = 1000
    x, weight = (x * scale).bfloat16(), weight.bfloat16()
    exact = x.double() @ weight.double().T
    assert (PanelMatrix(weight)(x).double() - exact).norm() <= 2**-8 * exact.norm()
