"""Brings the ranks' lines to the first one, in order. It runs on a thread, so no rank's model
waits for another's."""

import pickle
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch.distributed as dist

from strop.errors import StropError, first_line
from strop.inference.predictors.base import Line
from strop.ranks import RankLostError, Ranks

MOST_BYTES_AHEAD = 2**26  # of one rank's lines, waiting behind a slower rank's
PAUSE = 0.1  # seconds between two rounds


def owner(index: int, size: int) -> int:
    """Of every `size` rows each rank gets one, but not always the same: data may have a rhythm."""
    return (index + zlib.crc32(str(index // size).encode())) % size


class Relay:
    def __init__(self, ranks: Ranks, indices: range, write: Callable[[Line], None]) -> None:
        """`write` is called on the first rank."""
        self._ranks, self._indices, self._write = ranks, indices, write
        self._made = deque[bytes]()
        self._arrived = [deque[bytes]() for _ in range(ranks.size)]
        self._next, self._written = indices.start, [0] * ranks.size  # in bytes, for each rank
        self._own_written = 0
        self._own_error: StropError | None = None
        self._failure: BaseException | None = None
        self._has_ended = False
        self._round_done = threading.Condition()

    def share(self) -> Iterator[int]:
        return (i for i in self._indices if owner(i, self._ranks.size) == self._ranks.rank)

    def carry(self, lines: Iterable[Line]) -> None:
        """Takes the lines of `share`, and returns when all ranks' are written."""
        thread = threading.Thread(target=self._run, daemon=True)
        thread.start()
        made = 0
        try:
            for line in lines:
                self._made.append(packed := pickle.dumps(line))
                made += len(packed)
                with self._round_done:
                    while made - self._own_written > MOST_BYTES_AHEAD and not self._has_ended:
                        self._round_done.wait()
                if self._failure:
                    break
            thread.join()
        except BaseException as error:
            own = StropError(f"Rank {self._ranks.rank} failed: {first_line(error)}")
            self._own_error = StropError(str(error)) if isinstance(error, StropError) else own
            with self._round_done:
                self._round_done.wait_for(lambda: self._has_ended)
            raise
        if self._failure:
            raise self._failure

    def _run(self) -> None:
        try:
            while self._round():
                with self._round_done:
                    self._round_done.notify()
                    self._round_done.wait(PAUSE)
        except BaseException as error:
            self._failure = error
        with self._round_done:
            self._has_ended = True
            self._round_done.notify()

    def _round(self) -> bool:
        """Whether lines are still to come."""
        error = self._own_error  # first, so that all lines before it go too
        own = [self._made.popleft() for _ in range(len(self._made))]
        parts: list[Any] = [[]] * self._ranks.size
        try:
            dist.gather_object(own, parts if self._ranks.is_first else None)
        except RuntimeError as lost:
            raise RankLostError.after(lost) from None
        reached, written = self._ranks.each(lambda: self._take(parts, error))[0]
        self._own_written = written[self._ranks.rank]
        return reached < self._indices.stop

    def _take(self, parts: list[list[bytes]], error: StropError | None) -> tuple[int, list[int]]:
        for waiting, part in zip(self._arrived, parts, strict=True):
            waiting.extend(part)
        while waiting := self._arrived[rank := owner(self._next, self._ranks.size)]:
            self._written[rank] += len(waiting[0])
            self._write(pickle.loads(waiting.popleft()))
            self._next += 1
        if error:
            raise error
        return self._next, self._written
