"""The ops that models are written in. `reference.py` documents each of them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from strop.console import say
from strop.errors import first_line
from strop.kernels import reference
from strop.kernels.reference import Matrix


@dataclass(frozen=True)
class Kernels:
    name: str = "reference"
    prepare_matrix: Callable[..., Matrix] = Matrix
    prepare_int8_matrix: Callable[..., Matrix] = reference.Int8Matrix
    transposed_product: Callable[..., Tensor] = reference.transposed_product
    add_rms_norm: Callable[..., tuple[Tensor, Tensor]] = reference.add_rms_norm
    normalize_heads: Callable[..., Tensor] = reference.normalize_heads
    split_and_rotate: Callable[..., tuple[Tensor, Tensor, Tensor]] = reference.split_and_rotate
    swiglu: Callable[..., Tensor] = reference.swiglu
    tree_attention: Callable[..., Tensor] = reference.tree_attention
    paged_attention: Callable[..., Tensor] = reference.paged_attention
    target_logprobs: Callable[..., tuple[Tensor, Tensor]] = reference.target_logprobs
    sample: Callable[..., tuple[Tensor, Tensor, Tensor]] = reference.sample
    # Runs a pass of so many rows. It also returns a function that does so again, on what the inputs
    # then hold and in the same memory, for at least the given number of first rows.
    record: Callable[..., tuple[Tensor, Callable[[int], Tensor]]] | None = None


def select_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type == "cpu" and dtype in (torch.float32, torch.bfloat16):
        from strop.kernels.cpu import cpu_kernels

        return cpu_kernels()
    if device.type == "cuda" and has_bfloat16_cores(device):
        try:
            from strop.kernels.cuda import cuda_kernels
        except (ImportError, AttributeError) as error:  # Triton is missing, or too old
            say(f"The GPU runs slower kernels, for want of Triton 3.6: {first_line(error)}")
        else:
            return cuda_kernels(device)
    return Kernels()


def has_bfloat16_cores(gpu: torch.device) -> bool:
    """From Ampere on. Triton supports no older card."""
    return torch.cuda.get_device_capability(gpu)[0] >= 8
