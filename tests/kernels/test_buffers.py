import gc

import pytest
import torch

from strop.kernels.buffers import empty_like


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(0, 5), (3, 5), (301, 7, 64)])
def test_a_buffer_is_an_aligned_tensor_of_its_own(dtype, shape):
    buffers = [empty_like(torch.ones(1, dtype=dtype), *shape).fill_(n) for n in range(4)]
    gc.collect()
    for number, buffer in enumerate(buffers):
        assert torch.equal(buffer, torch.full(shape, number, dtype=dtype))
        assert buffer.data_ptr() % 64 == 0 and buffer.is_contiguous() and buffer._base is None
