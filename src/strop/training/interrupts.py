"""Ctrl-C and SIGTERM let the step finish, so that it can be saved. Ctrl-C again does not."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

from strop.errors import Stopped
from strop.ranks import Ranks, agreed

_NOTICE = b"\nStopping after this step. Press Ctrl-C to stop now, which may lose steps.\n"


class Interrupts:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._asked: int | None = None
        self._waits = True
        self._before: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._before[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def check(self) -> None:
        """All ranks stop if one was asked to."""
        if asked := max(self._ranks.gather(self._asked or 0)):
            raise agreed(Stopped(asked))

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """For work that is not worth waiting for. Several ranks do wait, to stay in step."""
        self._waits = self._ranks.size > 1
        try:
            self.check()
            yield
        finally:
            self._waits = True

    def _handle(self, number: int, _: object) -> None:
        if self._asked and number == signal.SIGTERM:  # a scheduler's and a launcher's are one
            return
        if self._asked or not self._waits:
            raise Stopped(self._asked or number)
        self._asked = number
        if self._ranks.is_first:
            with suppress(OSError):  # Ctrl-C has also ended the `tee` that read it
                os.write(2, _NOTICE)  # `print` may be what was interrupted
