"""The engine thread's loop. Each step's results cross to the HTTP thread in one call."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue

from strop.errors import StropError
from strop.server.errors import ApiError, queue_full
from strop.server.jobs import Job, Lane, News
from strop.server.metrics import Metrics

_log = logging.getLogger(__name__)


class Worker:
    def __init__(self, max_queue_size: int, metrics: Metrics) -> None:
        self.lanes: dict[str, Lane] = {}  # empty until the models are ready, and after the end
        self._limit, self._metrics = max_queue_size, metrics
        self._inbox = SimpleQueue[tuple[Job, bool]]()  # a job, and whether it is wanted
        # These belong to the HTTP thread.
        self._loop: asyncio.AbstractEventLoop | None = None
        self._jobs: set[Job] = set()
        self._queued = 0
        metrics.queued.set_function(lambda: self._queued)

    def require_ready(self) -> dict[str, Lane]:
        if not (lanes := self.lanes):
            raise ApiError(503, "The server is starting or stopping.")
        return lanes

    @contextmanager
    def running(self, job: Job) -> Iterator[None]:
        """For the HTTP thread. Leaving it, in any way, frees all that the job holds."""
        self._loop = asyncio.get_running_loop()
        self.require_ready()
        if job.size > self._limit:
            raise ApiError(400, f"The queue holds only {self._limit} completions.", "n")
        if self._queued + job.size > self._limit:
            raise queue_full()
        self._queued += job.size
        self._jobs.add(job)
        self._inbox.put((job, True))
        name, start, outcome = job.lane.name, time.monotonic(), "failed"
        try:
            yield
            outcome = "finished"
            self._metrics.duration.labels(name).observe(time.monotonic() - start)
        except asyncio.CancelledError:
            outcome = "abandoned"
            raise
        finally:
            self._inbox.put((job, False))
            self._jobs.remove(job)
            self._queued -= job.size
            self._metrics.requests.labels(name, outcome).inc()

    def run(self, lanes: list[Lane], goes_on: Callable[[], bool]) -> None:
        try:
            self.lanes = {lane.name: lane for lane in lanes}
            while goes_on():
                self._read_inbox(waits=not any(lane.jobs for lane in lanes))
                for lane in lanes:
                    if lane.jobs:
                        self._send(_advance(lane, list(lane.jobs)))
        finally:
            self.lanes = {}
            if self._loop and not self._loop.is_closed():
                self._loop.call_soon_threadsafe(self._end_jobs)

    def _read_inbox(self, waits: bool) -> None:
        """Only what is there now, so that a flood of requests can't hold up those that run."""
        with suppress(Empty):
            for _ in range(max(self._inbox.qsize(), waits)):
                job, is_wanted = self._inbox.get(timeout=0.5)
                if not is_wanted:
                    job.lane.drop(job)
                    continue
                try:
                    job.lane.add(job)
                except Exception as error:
                    self._send(_failed(job, error))
                else:
                    self._metrics.prompt_tokens.labels(job.lane.name).inc(job.prompt_tokens)

    def _send(self, news: News) -> None:
        if news and self._loop:
            self._loop.call_soon_threadsafe(_deliver, news)

    def _end_jobs(self) -> None:
        for job in self._jobs:
            job.deliver(ApiError(503, "The server has stopped."))


def _advance(lane: Lane, jobs: list[Job]) -> News:
    """If a step fails, each job tries it alone, so that only one that fails by itself is ended."""
    try:
        return lane.advance(jobs)
    except Exception as error:
        if len(jobs) == 1:
            is_known = isinstance(error, StropError)  # but not the request's fault
            return _failed(jobs[0], ApiError(500, str(error)) if is_known else error)
    return [item for job in jobs if job in lane.jobs for item in _advance(lane, [job])]


def _failed(job: Job, error: Exception) -> News:
    job.lane.drop(job)
    if not isinstance(error, StropError | ApiError):
        _log.error("A request failed.", exc_info=error)
    return [(job, ApiError.of(error))]  # without the traceback, whose frames hold tensors


def _deliver(news: News) -> None:
    for job, result in news:
        job.deliver(result)
