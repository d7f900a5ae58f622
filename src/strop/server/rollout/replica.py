"""One engine, which follows the HTTP process's orders between its steps."""

import gc
import logging
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from strop.engine import Request
from strop.engine.protocol import Session
from strop.engine.remote.identity import describe
from strop.engine.remote.transports import TransportError, gpu_of
from strop.errors import StropError, first_line
from strop.model.updates import WeightUpdate
from strop.options.rollout import RolloutServerOptions
from strop.runs.source import locate
from strop.server.errors import ApiError
from strop.server.rollout.fields import Prompt, UpdateFields
from strop.server.rollout.job import Job
from strop.server.rollout.loading import checked_config, load_base, replica_device
from strop.server.rollout.process import Order
from strop.server.rollout.receiving import Receiver

_log = logging.getLogger(__name__)


class Replica:
    def __init__(
        self,
        options: RolloutServerOptions,
        rank: int,
        inbox: SimpleQueue[Order],
        send: Callable[[tuple[int | None, dict[str, Any]]], None],
    ) -> None:
        self._options, self._inbox, self._send = options, inbox, send
        self._source, self._device = locate(options), replica_device(options, rank)
        self._receiver = Receiver(rank, options.engine_processes, self._device)
        self._jobs: dict[int, Job] = {}
        self._order = Order("", 0, None)  # the one that is being followed
        self._next: Order | None = None  # one that cut an update short
        self._load()

    def run(self) -> None:
        """Raises if the engine can't go on, so that whoever watches the server can restart it."""
        try:
            while self._order.kind != "close":
                self._engine.require_running()
                with suppress(Empty):
                    # Only those that are there now, so that a flood can't hold up what runs.
                    for _ in range(max(self._inbox.qsize(), not self._jobs)):
                        self._follow(self._inbox.get(block=not self._jobs, timeout=1))
                if self._jobs:
                    self._step()
        finally:
            if hasattr(self, "_engine"):
                self._engine.close()

    def card(self) -> dict[str, Any]:
        context = self._engine.renderer.context_length
        own = {"context_length": context, "gpu": gpu_of(self._device)}
        return describe(self._source, self._options) | own

    def _load(self) -> None:
        self._engine = load_base(self._options, self._device)
        self._session, self._version = Session(self._engine), 0

    def _follow(self, order: Order) -> None:
        self._next = order
        while self._next and self._order.kind != "close":
            self._order, self._next = self._next, None
            try:
                news = getattr(self, f"_on_{self._order.kind}")(self._order.content)
            except Exception as error:
                if not hasattr(self, "_engine"):  # it could not be loaded again
                    raise
                self._engine.require_running()
                news = _failure(error)
            if news:
                self._send((self._order.number, news))

    def _on_generate(self, content: tuple[dict[int, Prompt], list[int], bool]) -> None:
        prompts, stop_ids, streams = content
        if max(stop_ids, default=0) >= self._engine.vocabulary:
            raise StropError("stop_ids has a token that the model lacks.")
        self._engine.renderer.stop_ids = stop_ids  # the trainer's template may end turns otherwise
        groups = self._session.submit([Request(p.prompt_ids, p.options) for p in prompts.values()])
        numbered = zip(prompts, groups, strict=True)
        places = {one: (n, i) for n, group in numbered for i, one in enumerate(group)}
        self._jobs[self._order.number] = Job(places, {} if streams else None)

    def _on_cancel(self, _: None) -> None:
        if job := self._jobs.pop(self._order.number, None):
            self._session.cancel(job.unfinished)

    def _on_release(self, _: None) -> None:
        self._receiver.leave_group()

    _on_close = _on_release

    def _on_reset(self, _: None) -> dict[str, Any]:
        self._end_jobs(_replaced())
        self._engine.close()
        del self._engine, self._session
        gc.collect()
        self._load()
        return {"done": True, "loaded": True}

    def _on_update(self, fields: UpdateFields) -> dict[str, Any]:
        self._end_jobs(_replaced())
        config = fields.adapter_config
        config = None if config is None else checked_config(config, self._source.base)
        tensors = self._receiver.tensors(fields.tensors, self._next_bucket)
        self._engine.load_weights(WeightUpdate(fields.version, config, tensors))
        self._version = fields.version
        return {"done": True, "loaded": True}

    def _next_bucket(self) -> Any:
        self._send((self._order.number, {"done": True, "loaded": False}))
        while (order := self._inbox.get()).kind == "cancel":  # there is nothing left to cancel
            pass
        if order.kind != "bucket":
            self._next = order
            raise _replaced()
        self._order = order
        return order.content

    def _on_bucket(self, _: Any) -> None:
        raise ApiError(409, "No update is waiting for a bucket.", code="stale")

    def _on_open(self, host: str) -> dict[str, Any]:
        return {"done": True, "port": self._receiver.open_group(host)}

    def _on_join(self, content: tuple[str, int, str]) -> dict[str, Any]:
        self._receiver.join_group(*content)
        return {"done": True}

    def _step(self) -> None:
        try:
            self._session.step()
        except Exception as error:
            self._engine.require_running()
            self._end_jobs(error)
        for number, job in list(self._jobs.items()):
            if samples := job.progress(self._version):
                self._send((number, {"samples": samples, "done": not job.unfinished}))
            if not job.unfinished:
                del self._jobs[number]

    def _end_jobs(self, error: Exception) -> None:
        news = _failure(error)
        while self._jobs:
            number, job = self._jobs.popitem()
            self._session.cancel(job.unfinished)
            self._send((number, news))


def _replaced() -> ApiError:
    return ApiError(409, "The server's weights are being replaced.", code="stale")


def _failure(cause: Exception) -> dict[str, Any]:
    if isinstance(cause, TransportError):
        cause = ApiError(502, str(cause), code="transport")
    elif not isinstance(cause, StropError | ApiError):
        _log.error("A request failed.", exc_info=cause)
        cause = ApiError(500, f"Its engine failed: {first_line(cause)}")
    error = ApiError.of(cause)
    return {"error": str(error), "status": error.status, "code": error.code}
