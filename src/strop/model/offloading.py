"""Frees the memory of tensors for a while. The tensors and all views of them stay valid."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


@contextmanager
def offloaded(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Inside, their values are on the host, and nothing may read them."""
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
    moved = []
    try:
        for storage in storages.values():
            if storage.resizable():  # a mapped file is not, and takes no memory of its own
                moved.append((storage, torch.UntypedStorage(storage.nbytes()).copy_(storage)))
                storage.resize_(0)
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()  # so that another process can have it
        yield
    finally:
        while moved:
            storage, values = moved.pop()
            storage.resize_(values.nbytes())
            storage.copy_(values)
