"""A request's work, as the HTTP thread and the engine thread pass it between them."""

import asyncio
from abc import ABC, abstractmethod
from typing import Any

from strop.server.metrics import Metrics


class Job:
    """Its methods belong to the HTTP thread."""

    def __init__(self, lane: "Lane", work: list[Any], size: int, prompt_tokens: int) -> None:
        """`size` is how many places it takes in the queue."""
        self.lane, self.work, self.size, self.prompt_tokens = lane, work, size, prompt_tokens
        self._results: list[Any] = []
        self._error: Exception | None = None
        self._news = asyncio.Event()

    def deliver(self, result: Any) -> None:
        if isinstance(result, Exception):
            self._error = result
        else:
            self._results.append(result)
        self._news.set()

    async def results(self) -> list[Any]:
        """Waits for at least one, and gives all that have come since the last call."""
        while not self._results:
            if self._error:
                raise self._error
            self._news.clear()
            await self._news.wait()
        results, self._results = self._results, []
        return results


News = list[tuple[Job, Any]]  # a result of each job, or the exception that ended it


class Lane(ABC):
    """One served model and its jobs. Only the engine thread calls these methods."""

    def __init__(self, name: str, metrics: Metrics, longest: int) -> None:
        self.name, self.metrics, self.longest = name, metrics, longest
        self.jobs: dict[Job, Any] = {}

    @abstractmethod
    def warm_up(self) -> None:
        """Loads kernels and packs weights, which would otherwise delay the first request."""

    @abstractmethod
    def add(self, job: Job) -> None: ...

    def drop(self, job: Job) -> None:
        self.jobs.pop(job, None)

    @abstractmethod
    def advance(self, jobs: list[Job]) -> News:
        """One step, which is given all jobs unless it has failed with them."""
