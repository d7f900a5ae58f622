"""Starts and stops the two threads."""

import gc
import socket
import threading
from contextlib import suppress
from functools import partial

from strop.console import say
from strop.engine import load_engines
from strop.errors import StropError
from strop.inference.tasks import load_task, task_of
from strop.options.serving import ServeOptions
from strop.runs.source import locate
from strop.server.address import BACKLOG, url_of
from strop.server.app import build_app
from strop.server.guard import Guard
from strop.server.http import PATIENCE, http_server
from strop.server.jobs import Lane
from strop.server.lanes import ReadingLane, WritingLane
from strop.server.metrics import Metrics
from strop.server.worker import Worker


def launch(options: ServeOptions, listener: socket.socket, key: str | None) -> None:
    """The model stays on this thread: OpenMP starts a team for each thread that uses it."""
    _allow_connections(options.max_queue_size + BACKLOG)
    metrics, url = Metrics(), url_of(listener)
    worker = Worker(options.max_queue_size, metrics)
    server = http_server(Guard(build_app(worker, metrics), options, key, metrics))
    http = threading.Thread(target=server.run, args=([listener.dup()],), daemon=True)
    http.start()
    try:
        say(f"Loading {options.model}, to serve at {url}")
        lanes = _load(options, metrics)
        for lane in lanes:
            lane.warm_up()
        gc.freeze()  # or each full collection would stall all streams to walk through torch
        say(f"Serving {', '.join(lane.name for lane in lanes)} at {url}/v1")
        worker.run(lanes, partial(_goes_on, http, lanes))
        raise RuntimeError("The HTTP thread has ended.")
    finally:
        gc.unfreeze()  # at exit, Triton reports frozen objects as leaks
        server.should_exit = True
        http.join(PATIENCE + 1)


def _goes_on(http: threading.Thread, lanes: list[Lane]) -> bool:
    """A server whose engine has ended stops, so that whoever watches it can start another."""
    for lane in lanes:
        if isinstance(lane, WritingLane):
            lane.engine.require_running()
        elif isinstance(lane, ReadingLane) and lane.task.reader.host:
            lane.task.reader.host.require_running()
    return http.is_alive()


def _load(options: ServeOptions, metrics: Metrics) -> list[Lane]:
    if (task := task_of(options)) != "causal_lm":
        if options.adapters:
            raise StropError(f"Named adapters are for models that write text, not for {task}.")
        return [ReadingLane(options.name, metrics, load_task(options))]
    base = locate(options).base
    for name, path in options.named_adapters.items():
        if (
            task := task_of(options.model_copy(update={"model": base, "adapter": path}))
        ) != "causal_lm":
            raise StropError(
                f"The adapter {name} is of task_type {task}. Give it a server of its own."
            )
    main, others = load_engines(options, options.named_adapters)
    engines = {options.name: main} | others
    return [WritingLane(name, metrics, engine) for name, engine in engines.items()]


def _allow_connections(count: int) -> None:
    """Each is an open file, and macOS starts a process with room for 256."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (min(count, hard) if hard > 0 else count, hard)
            )
