"""Chooses the fastest way to multiply by a weight on this processor."""

import torch
from torch import Tensor

from strop.kernels.cpu.panels import PanelMatrix
from strop.kernels.cpu.scalars import FEATURES
from strop.kernels.reference import Int8Matrix, Matrix


def has_native_bfloat16() -> bool:
    return "+avx512bf16" in FEATURES and torch.backends.mkldnn.is_available()


def has_fast_bfloat16() -> bool:
    return "+avx2" in FEATURES


def prepare_matrix(weight: Tensor) -> Matrix:
    # Without a matrix unit, panels match oneDNN on many rows and beat it on few.
    if weight.dtype is torch.bfloat16 and "+amx-bf16" in FEATURES and has_native_bfloat16():
        return OneDnnMatrix(weight)
    # On Arm, the platform's BLAS knows the matrix units best.
    return PanelMatrix(weight) if "+avx2" in FEATURES else Matrix(weight)


def prepare_int8_matrix(weight: Tensor) -> Matrix:
    return PanelMatrix(weight, int8=True) if "+avx2" in FEATURES else Int8Matrix(weight)


class OneDnnMatrix(Matrix):
    """Pre-packed for oneDNN. These ops are private to torch, so they appear only here."""

    def __init__(self, weight: Tensor) -> None:
        self.dtype = weight.dtype
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 64)

    def __call__(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), self.packed, None, "none", [], "")
