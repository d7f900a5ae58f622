"""The few collectives that the rest needs. All ranks must call them in the same order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from strop.errors import StropError, first_line

if TYPE_CHECKING:
    from torch import Tensor

BUCKET_BYTES = 2**26


class RankLostError(StropError):
    """Not a cause: the rank that stopped has its own."""

    @staticmethod
    def after(error: RuntimeError) -> RankLostError:
        return RankLostError(f"Another rank has stopped: {first_line(error):.300}")


def agreed[Error: BaseException](error: Error) -> Error:
    """Marks an error that all ranks raise at the same point, so that collectives stay safe."""
    vars(error)["is_agreed"] = True
    return error


def is_agreed(error: BaseException) -> bool:
    return "is_agreed" in vars(error)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # on its host
    local_size: int = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        import torch.distributed as dist

        values: list[Any] = [None] * self.size
        with _reaching_others():
            dist.all_gather_object(values, value)
        return values

    def each[T](self, work: Callable[[], T]) -> list[T]:
        """Gathers what `work` returns. If one rank meets a StropError, all raise it."""
        try:
            outcome: T | StropError = work()
        except StropError as error:
            if self.size == 1 or isinstance(error, RankLostError):
                raise
            outcome = error
        results = []
        for found in self.gather(outcome):
            if isinstance(found, StropError):
                raise agreed(found)
            results.append(found)
        return results

    def first[T](self, work: Callable[[], T]) -> T:
        """The first rank does the work, and all get the result."""
        return self.each(lambda: work() if self.is_first else None)[0]  # type: ignore[return-value]

    def in_turns[T](self, work: Callable[[], T]) -> T:
        """On each host, one rank at a time. Each keeps its own result."""
        own: list[T] = []
        for turn in range(max(self.gather(self.local_size))):
            is_mine = turn == self.local_rank
            self.each(lambda: own.append(work()) if is_mine else None)  # noqa: B023
        return own[0]

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """In place. They must be contiguous, and of one dtype."""
        if self.size == 1:
            return
        import torch
        import torch.distributed as dist

        for bucket in _buckets(tensors):
            flat = torch.cat([t.flatten() for t in bucket]) if bucket[1:] else bucket[0].view(-1)
            with _reaching_others():
                dist.all_reduce(flat)
            for tensor, total in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
                tensor.view(-1).copy_(total)


ALONE = Ranks()


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and size + tensor.nbytes > BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.nbytes
    if bucket:
        yield bucket


@contextmanager
def _reaching_others() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankLostError.after(error) from None
