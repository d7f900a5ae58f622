"""Numba kernels for fp32 and bf16. They compile on first use, and are then cached on disk."""

import ctypes
import mmap
import platform
from functools import cache, partial

from strop.kernels import Kernels, reference
from strop.kernels.cpu import logits, matmul, paged_attention, panels, pointwise, tree_attention
from strop.kernels.cpu.replay import record
from strop.kernels.cpu.scalars import use_torchs_thread_count
from strop.kernels.pointwise import pointwise_ops

HUGE_HEAP = 2_000_000_000


def cpu_kernels() -> Kernels:
    use_torchs_thread_count()
    _tune_heap()
    pointwise_kernels = pointwise_ops(pointwise)
    return Kernels(
        name="cpu",
        prepare_matrix=matmul.prepare_matrix,
        prepare_int8_matrix=matmul.prepare_int8_matrix,
        transposed_product=panels.transposed_product,
        **pointwise_kernels,
        normalize_heads=partial(reference.normalize_heads, norm=pointwise_kernels["add_rms_norm"]),
        tree_attention=tree_attention.tree_attention,
        paged_attention=paged_attention.paged_attention,
        target_logprobs=logits.target_logprobs,
        sample=logits.sample,
        record=record,
    )


@cache
def _tune_heap() -> None:
    """glibc hands large freed blocks back to the system, and every reuse then faults pages in."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc, (fast_size, trim_threshold, mmap_threshold, most_mmaps) = (
        ctypes.CDLL(None),
        (1, -1, -3, -4),
    )
    libc.mallopt(mmap_threshold, 32 << 20)
    libc.mallopt(trim_threshold, 2**31 - 1)
    libc.mallopt(fast_size, 0)  # or crumbs would keep freed neighbours from merging
    # The heap grows by an untouched stretch of huge pages, which are quicker to get and to read.
    libc.mallopt(most_mmaps, 0)
    libc.valloc.restype = ctypes.c_void_p
    stretch = ctypes.c_void_p(libc.valloc(HUGE_HEAP))
    libc.mallopt(most_mmaps, 65536)
    if stretch:
        libc.madvise(stretch, ctypes.c_size_t(HUGE_HEAP), mmap.MADV_HUGEPAGE)
        libc.free(stretch)
