"""Triton kernels. They compile on first use, and Triton caches them on disk."""

import torch

from strop.kernels import Kernels
from strop.kernels.cuda import (
    head_norms,
    logits,
    matmul,
    paged_attention,
    pointwise,
    tree_attention,
)
from strop.kernels.cuda.graphs import Graphs
from strop.kernels.pointwise import pointwise_ops


def cuda_kernels(device: torch.device) -> Kernels:
    return Kernels(
        name="cuda",
        prepare_matrix=matmul.CudaMatrix,
        prepare_int8_matrix=matmul.CudaInt8Matrix,
        transposed_product=matmul.transposed_product,
        **pointwise_ops(pointwise),
        normalize_heads=head_norms.normalize_heads,
        tree_attention=tree_attention.tree_attention,
        paged_attention=paged_attention.paged_attention,
        target_logprobs=logits.target_logprobs,
        sample=logits.sample,
        record=Graphs(device).record,
    )
