"""Runs a function over batches on all cores, in order, without reading far ahead."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from typing import Any

from strop.data.shelf import unwrap, wrap
from strop.errors import StropError

MOST_WORKERS = 16  # one process reads for them all
FEWEST_BATCHES = 3  # fewer are done before workers have started
_job: Callable[[Any], Any]


def in_parallel[Batch, Result](
    job: Callable[[Batch], Result], batches: Iterator[Batch]
) -> Generator[Result, None, None]:
    first = list(islice(batches, FEWEST_BATCHES))
    # Workers are forked, as starting them anew would take seconds. Only Linux does that safely.
    count = min(len(os.sched_getaffinity(0)), MOST_WORKERS) if sys.platform == "linux" else 1
    if count == 1 or len(first) < FEWEST_BATCHES or multiprocessing.current_process().daemon:
        yield from map(job, chain(first, batches))
        return
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(count, context, initializer=_start, initargs=(job,))
    pending: deque[Future[Result] | Batch] = deque()
    try:
        for batch in chain(first, batches):
            wrapped = wrap(batch)
            pending.append(pool.submit(_run, wrapped) if isinstance(wrapped, bytes) else batch)
            if len(pending) > 2 * count:
                yield _finish(pending.popleft(), job)
        while pending:
            yield _finish(pending.popleft(), job)
    except BrokenProcessPool:
        raise StropError("A process that prepared rows was killed, perhaps for memory.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _finish[Result, Batch](work: Future[Result] | Batch, job: Callable[[Batch], Result]) -> Result:
    return work.result() if isinstance(work, Future) else job(work)


def _start(job: Callable[[Any], Any]) -> None:
    global _job
    _job = job
    gc.freeze()  # collecting would go through, and so copy, all of the parent's objects
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(wrapped: bytes) -> Any:
    return _job(unwrap(wrapped))
