"""Frees the memory of tensors for a while. The tensors and all views of them stay valid."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from strop.model.hardware import give_memory_back


@contextmanager
def offloaded(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Inside, their values are on the host, and nothing may read them."""
    moved = []
    try:
        for storage in _storages(tensors):
            moved.append((storage, torch.UntypedStorage(storage.nbytes()).copy_(storage)))
            storage.resize_(0)
        give_memory_back()
        yield
    finally:
        while moved:
            storage, values = moved.pop()
            storage.resize_(values.nbytes())
            storage.copy_(values)


def discard(tensors: Iterable[Tensor]) -> Callable[[], None]:
    """Nothing may read them before the result is called, which gives them arbitrary values."""
    sizes = [(storage, storage.nbytes()) for storage in _storages(tensors)]
    for storage, _ in sizes:
        storage.resize_(0)
    give_memory_back()

    def allocate() -> None:
        for storage, size in sizes:
            storage.resize_(size)

    return allocate


def _storages(tensors: Iterable[Tensor]) -> list[torch.UntypedStorage]:
    found = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
    # A mapped file can't be resized, and takes no memory of its own.
    return [storage for storage in found.values() if storage.resizable()]
