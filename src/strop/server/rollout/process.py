"""The start and end of an engine's process. It watches its parent before it imports torch."""

import os
import signal
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NamedTuple

from strop.errors import StropError
from strop.options.rollout import RolloutServerOptions
from strop.ranks.variables import thread_share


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
        os.environ.update(thread_share(count) | os.environ)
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


def _read(pipe: Connection, inbox: SimpleQueue[Order]) -> None:
    """The pipe closes however the parent ends."""
    with suppress(EOFError, OSError):
        while True:
            inbox.put(pipe.recv())
    if hasattr(os, "killpg"):
        os.killpg(os.getpid(), signal.SIGKILL)  # vLLM's keeper is outside, and cleans up after it
    os._exit(1)
