"""`nproc`: starts ranks on this machine, and sees to it that none outlives the others."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import psutil

from strop.errors import Stopped, StropError, first_line
from strop.ranks.group import RankLostError, Ranks

T = TypeVar("T")
GRACE = 120  # seconds in which the others may save, once a rank has failed


def run_on_ranks(work: Callable[[Ranks], T], count: int, device: str, timeout: float) -> T:
    """What `work` returns on the first rank, or the error that ended the ranks."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    variables = {"OMP_NUM_THREADS": str(max(cores // count, 1))} | os.environ
    job = surroundings(), packed(work), count, device, timeout
    children: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="strop-ranks-") as folder:
        Path(folder, "job").write_bytes(pickle.dumps(job))
        try:
            for rank in range(count):
                # A child ends when its stdin closes. In its own session, it gets Ctrl-C only once.
                command = [sys.executable, "-P", "-m", "strop.ranks.child", folder, str(rank)]
                children.append(
                    subprocess.Popen(
                        command, stdin=subprocess.PIPE, env=variables, start_new_session=True
                    )
                )
            with _passing_signals(children) as signals:
                ended = _wait(children)
        finally:
            for child in children:
                _end(child)
        outcomes = {rank: _outcome(Path(folder, str(rank)), rank, children[rank]) for rank in ended}
    if errors := [one for one in outcomes.values() if isinstance(one, BaseException)]:
        if signals:
            raise Stopped(signals[0])
        raise min(errors, key=lambda error: isinstance(error, RankLostError))
    return outcomes[0]


def packed(work: Callable[[Ranks], Any]) -> bytes:
    try:
        return cloudpickle.dumps(work)
    except Exception as error:
        raise StropError(
            f"A function in the options can't be sent to other processes: {first_line(error)}. "
            "Give it as file.py:function."
        ) from None


def surroundings() -> tuple[list[str], str | None]:
    """What another process needs in order to find, and to name, the caller's functions."""
    return list(map(os.path.abspath, sys.path)), getattr(sys.modules["__main__"], "__file__", None)


def adopt(paths: list[str], main_file: str | None) -> None:
    sys.path += [path for path in paths if path not in sys.path]
    sys.modules["__main__"].__file__ = main_file


def _wait(children: list[subprocess.Popen[bytes]]) -> list[int]:
    """The ranks that have ended, in that order. One may hang for good on a dead one."""
    ended: list[int] = []
    deadline = float("inf")
    while len(ended) < len(children) and time.monotonic() < deadline:
        time.sleep(0.05)
        for rank, child in enumerate(children):
            if rank not in ended and child.poll() is not None:
                ended.append(rank)
                if child.returncode:
                    deadline = min(deadline, time.monotonic() + GRACE)
    return ended


def _outcome(path: Path, rank: int, child: subprocess.Popen[bytes]) -> Any:
    if path.exists():
        return pickle.loads(path.read_bytes())
    if child.returncode == -signal.SIGKILL:
        return StropError(f"Rank {rank} was killed, perhaps for memory.")
    return StropError(f"Rank {rank} ended with exit code {child.returncode}.")


def _end(child: subprocess.Popen[bytes]) -> None:
    if child.poll() is None:
        with suppress(psutil.Error):
            for process in psutil.Process(child.pid).children(recursive=True):
                process.kill()
        child.kill()
    child.communicate()


@contextmanager
def _passing_signals(children: list[subprocess.Popen[bytes]]) -> Iterator[list[int]]:
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        for child in children:
            child.send_signal(number)

    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    heeded = [n for n in numbers if signal.getsignal(n) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, pass_on) for number in heeded}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
