"""The engines' processes, as the HTTP process sees them."""

import asyncio
import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import AsyncGenerator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import psutil

from strop.errors import StropError
from strop.options.rollout import RolloutServerOptions
from strop.server.errors import ApiError
from strop.server.rollout.process import Order, run_replica

BEAT = 0.25  # seconds between signs of life
GRACE = 10  # seconds for an engine to close
News = AsyncGenerator[dict[str, Any] | None, None]


class _Child(NamedTuple):
    process: BaseProcess
    pipe: Connection
    sender: ThreadPoolExecutor  # one thread: orders keep their order, and a full pipe blocks no one


class Replicas:
    def __init__(self, options: RolloutServerOptions) -> None:
        self.options, self.count = options, options.engine_processes
        self.cards: list[dict[str, Any]] = []  # what each has loaded, once all have
        self.is_stopping = False
        self._children: list[_Child] = []
        self._loaded: dict[int, dict[str, Any]] = {}
        self._failure: str | None = None
        self._jobs: dict[int, asyncio.Queue[dict[str, Any]]] = {}
        self._numbers = itertools.count(1)

    def start(self) -> None:
        context, loop = multiprocessing.get_context("spawn"), asyncio.get_running_loop()
        for rank in range(self.count):
            mine, theirs = context.Pipe()
            process = context.Process(target=run_replica, args=(self.options, rank, theirs))
            process.start()
            theirs.close()
            self._children.append(_Child(process, mine, ThreadPoolExecutor(1)))
            threading.Thread(target=self._listen, args=(loop, rank), daemon=True).start()

    def require_alive(self) -> None:
        if self._failure:
            raise StropError(self._failure)
        for process, *_ in self._children:
            if not process.is_alive():
                raise StropError(f"An engine's process ended with the status {process.exitcode}.")

    def require_ready(self) -> None:
        if self.is_stopping or not self.cards:
            raise ApiError(503, "The server is starting or stopping.")
        if self._is_frozen():
            raise ApiError(503, "An engine's process is suspended.")

    def tell(self, kind: str) -> None:
        for rank in range(self.count):
            self._send(rank, Order(kind, 0, None))

    def ask(self, kind: str, work: Mapping[int, Any]) -> News:
        """Sends each rank its work at once. Yields their news, and None while there is none."""
        number = next(self._numbers)
        self._jobs[number] = asyncio.Queue()
        for rank, content in work.items():
            self._send(rank, Order(kind, number, content))
        return self._news(number, list(work))

    def end(self) -> None:
        if self.cards:
            self.tell("close")
        for process, _, sender in self._children:
            try:
                process.join(GRACE if self.cards else 0)
            finally:
                with suppress(AttributeError, OSError):  # and what it has started
                    os.killpg(process.pid or 0, signal.SIGKILL)
                process.kill()
                process.join()
                sender.shutdown(cancel_futures=True)

    async def _news(self, number: int, ranks: list[int]) -> News:
        queue, left = self._jobs[number], len(ranks)
        try:
            while left:
                if self.is_stopping:
                    self.require_ready()
                try:
                    async with asyncio.timeout(BEAT):
                        news = await queue.get()
                except TimeoutError:
                    if not self._is_frozen():
                        yield None
                    continue
                if "error" in news:
                    raise ApiError(news["status"], news["error"], code=news["code"])
                left -= news.pop("done", False)
                yield news
        finally:
            del self._jobs[number]
            if left:
                for rank in ranks:
                    self._send(rank, Order("cancel", number, None))

    def _is_frozen(self) -> bool:
        with suppress(psutil.Error):
            states = (psutil.Process(child.process.pid).status() for child in self._children)
            return psutil.STATUS_STOPPED in states
        return False

    def _send(self, rank: int, order: Order) -> None:
        child = self._children[rank]
        child.sender.submit(child.pipe.send, order)

    def _listen(self, loop: asyncio.AbstractEventLoop, rank: int) -> None:
        with suppress(EOFError, OSError, RuntimeError):  # the process or the loop has ended
            while True:
                loop.call_soon_threadsafe(self._deliver, rank, *self._children[rank].pipe.recv())

    def _deliver(self, rank: int, number: int | None, news: dict[str, Any]) -> None:
        if number in self._jobs:
            self._jobs[number].put_nowait(news)
        elif number is None and "error" in news:
            self._failure = news["error"]
        elif number is None:
            self._loaded[rank] = news
            if len(self._loaded) == self.count:
                self.cards = [self._loaded[one] for one in range(self.count)]
