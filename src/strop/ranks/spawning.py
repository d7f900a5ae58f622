"""`nproc`: starts ranks on this machine, and sees to it that none outlives the others."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import psutil

from strop.errors import Stopped, StropError, first_line
from strop.ranks.group import RankLostError, Ranks
from strop.ranks.variables import thread_share

Surroundings = tuple[list[str], str | None]
GRACE = 120  # seconds in which the others may save, once a rank has failed
_STOPS = signal.SIGINT, signal.SIGTERM


class DiedError(StropError):
    """A process has ended without saying why."""


class Child:
    """A process that runs one task. It removes `folder` and ends if this process dies."""

    def __init__(
        self, name: str, task: Callable[[], Any], found: Surroundings, folder: str, **settings: Any
    ) -> None:
        """`settings` are Popen's."""
        self._name, self._path = name, Path(folder, name.lower().replace(" ", "-"))
        self._path.with_suffix(".job").write_bytes(pickle.dumps((found, pickle.dumps(task))))
        command = [sys.executable, "-P", "-m", "strop.ranks.child", str(self._path)]
        # It ends when its stdin closes. In its own session, it gets Ctrl-C only once.
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, start_new_session=True, **settings
        )

    def outcome(self) -> Any:
        """Once it has ended: the task's result, or its error."""
        if self._path.exists():
            return pickle.loads(self._path.read_bytes())
        if self.process.returncode == -signal.SIGKILL:
            return DiedError(f"{self._name} was killed, perhaps for memory.")
        return DiedError(f"{self._name} ended with exit code {self.process.returncode}.")

    def close(self) -> None:
        if self.process.poll() is None:
            with suppress(psutil.Error):
                for process in psutil.Process(self.process.pid).children(recursive=True):
                    with suppress(psutil.Error):
                        if "strop.drivers.keeper" not in process.cmdline():  # it tidies up
                            process.kill()
            self.process.kill()
        self.process.communicate()


def run_on_ranks[T](
    work: Callable[[Ranks], T], count: int, device: str, timeout: float, grace: float | None = None
) -> T:
    """What `work` returns on the first rank, or the error that ended the ranks."""
    variables, sent = thread_share(count) | os.environ, packed(work)
    children: list[Child] = []
    with tempfile.TemporaryDirectory(prefix="strop-ranks-") as folder, ExitStack() as stack:
        for rank in range(count):
            seat = rank, count, rank, count, Path(folder, "meeting").as_uri()
            task = partial(as_rank, sent, seat, device, timeout)
            child = Child(f"Rank {rank}", task, surroundings(), folder, env=variables)
            children.append(stack.enter_context(closing(child)))
        with passing_signals(children) as signals:
            ended = _wait(children, grace or GRACE)
        outcomes = {rank: children[rank].outcome() for rank in ended}
    if error := root_error(outcomes.values()):
        raise Stopped(signals[0]) if signals else error
    return outcomes[0]


def as_rank(work: bytes, seat: tuple[Any, ...], device: str, timeout: float, *extra: Any) -> Any:
    # Until all have met, a signal must end it: Python's handler would not run while it waits.
    for number in _STOPS:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)  # Ray's processes pass on a blocked SIGINT
    from strop.ranks.joining import Seat, joined

    with joined(Seat(*seat), device, timeout) as ranks:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        return pickle.loads(work)(ranks, *extra)


def root_error(outcomes: Iterable[Any]) -> BaseException | None:
    """The error that tells most, and of equal ones the first."""
    errors = [one for one in outcomes if isinstance(one, BaseException)]
    return min(
        errors, key=lambda e: (isinstance(e, RankLostError), isinstance(e, DiedError)), default=None
    )


def check_rereadable(datasets: Iterable[object]) -> None:
    for path in (Path(name) for name in datasets if isinstance(name, str)):
        if path.is_fifo() or str(path).startswith(("/dev/stdin", "/dev/fd/", "/proc/self/")):
            raise StropError(f"Each rank reads the rows, so {path} must be a file and not a pipe.")


def packed(work: Callable[..., Any]) -> bytes:
    try:
        return cloudpickle.dumps(work)
    except Exception as error:
        raise StropError(
            f"A function in the options can't be sent to other processes: {first_line(error)}. "
            "Give it as file.py:function."
        ) from None


def surroundings() -> Surroundings:
    """What another process needs in order to find, and to name, the caller's functions."""
    return list(map(os.path.abspath, sys.path)), getattr(sys.modules["__main__"], "__file__", None)


def adopt(paths: list[str], main_file: str | None) -> None:
    sys.path += [path for path in paths if path not in sys.path]
    del sys.modules["__main__"].__file__  # a notebook has none
    if main_file:
        sys.modules["__main__"].__file__ = main_file


def _wait(children: list[Child], grace: float) -> list[int]:
    """The ranks that have ended, in that order. One may hang for good on a dead one."""
    ended: list[int] = []
    deadline = float("inf")
    while len(ended) < len(children) and time.monotonic() < deadline:
        time.sleep(0.05)
        for rank, child in enumerate(children):
            if rank not in ended and child.process.poll() is not None:
                ended.append(rank)
                if child.process.returncode:
                    deadline = min(deadline, time.monotonic() + grace)
    return ended


@contextmanager
def passing_signals(children: list[Child]) -> Iterator[list[int]]:
    """Yields the list of those that have come."""
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        for child in children:
            child.process.send_signal(number)

    is_main = threading.current_thread() is threading.main_thread()
    numbers = _STOPS if is_main else ()
    heeded = [n for n in numbers if signal.getsignal(n) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, pass_on) for number in heeded}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
