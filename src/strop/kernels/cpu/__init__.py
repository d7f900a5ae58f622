"""Numba kernels for fp32 and bf16. They compile on first use, and are then cached on disk."""

import ctypes
import platform

from strop.kernels import Kernels
from strop.kernels.cpu import logits, matmul, paged_attention, panels, pointwise, tree_attention
from strop.kernels.cpu.replay import record
from strop.kernels.cpu.scalars import use_torchs_thread_count
from strop.kernels.pointwise import pointwise_ops


def cpu_kernels() -> Kernels:
    use_torchs_thread_count()
    _keep_freed_memory()
    return Kernels(
        name="cpu",
        prepare_matrix=matmul.prepare_matrix,
        prepare_int8_matrix=matmul.prepare_int8_matrix,
        transposed_product=panels.transposed_product,
        **pointwise_ops(pointwise),
        tree_attention=tree_attention.tree_attention,
        paged_attention=paged_attention.paged_attention,
        target_logprobs=logits.target_logprobs,
        sample=logits.sample,
        record=record,
    )


def _keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the system, and every reuse then faults pages in."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 2**31 - 1)
