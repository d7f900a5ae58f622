"""Where the tests run: the CPU, a GPU (TEST_DEVICE=cuda), or Triton's interpreter on the CPU."""

import os

import torch

from strop.kernels import select_kernels

DEVICE = torch.device(os.environ.get("TEST_DEVICE", "cpu"))
INTERPRETS = os.environ.get("TRITON_INTERPRET") == "1"
USES_TRITON = INTERPRETS or DEVICE.type == "cuda"
# The interpreter computes with NumPy, which has no bfloat16.
DTYPES = [torch.float32] + [torch.float16] * USES_TRITON + [torch.bfloat16] * (not INTERPRETS)


def tuned_kernels():
    if INTERPRETS:
        from strop.kernels.cuda import cuda_kernels

        return cuda_kernels(DEVICE)
    return select_kernels(DEVICE, torch.float32)
