"""The start and end of an engine's process. It watches its parent before it imports torch."""

import os
import signal
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NamedTuple

import psutil

from strop.errors import StropError
from strop.options.rollout import RolloutServerOptions


class Order(NamedTuple):
    kind: str
    number: int  # which its news carries
    content: Any


def run_replica(options: RolloutServerOptions, rank: int, pipe: Connection) -> None:
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)  # so that one signal ends all that an engine starts, and Ctrl-C none
    inbox = SimpleQueue[Order]()
    reader = threading.Thread(target=_read, args=(pipe, inbox), daemon=True)
    reader.start()
    if (count := options.engine_processes) > 1:
        cores = min(psutil.cpu_count(logical=False) or 1, _allowed_cores())
        for name in "OMP_NUM_THREADS", "NUMBA_NUM_THREADS":
            os.environ.setdefault(name, str(max(cores // count, 1)))
    from strop.server.rollout.replica import Replica

    with suppress(BrokenPipeError):
        try:
            replica = Replica(options, rank, inbox, pipe.send)
            pipe.send((None, replica.card()))
            replica.run()
            return
        except StropError as error:
            pipe.send((None, {"error": str(error)}))
    reader.join()  # the parent reports it, and then ends this process


def _allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _read(pipe: Connection, inbox: SimpleQueue[Order]) -> None:
    """The pipe closes however the parent ends."""
    with suppress(EOFError, OSError):
        while True:
            inbox.put(pipe.recv())
    if hasattr(os, "killpg"):
        os.killpg(os.getpid(), signal.SIGKILL)  # vLLM's keeper is outside, and cleans up after it
    os._exit(1)
