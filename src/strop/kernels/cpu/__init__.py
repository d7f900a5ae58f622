"""Numba kernels for fp32 and bf16. They compile on first use, and are then cached on disk."""

from functools import partial

from strop.heap import tune_heap
from strop.kernels import Kernels, reference
from strop.kernels.cpu import logits, matmul, paged_attention, panels, pointwise, tree_attention
from strop.kernels.cpu.replay import record
from strop.kernels.cpu.scalars import use_torchs_thread_count
from strop.kernels.pointwise import pointwise_ops


def cpu_kernels() -> Kernels:
    use_torchs_thread_count()
    tune_heap()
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
