"""`strop rollout`. This process talks to the trainer, and never imports torch. Others sample."""

import asyncio
import signal
import socket
from contextlib import suppress

from strop.console import say
from strop.options.rollout import BUCKET_BYTES, RolloutServerOptions
from strop.server.address import api_key, listen, url_of
from strop.server.guard import Guard
from strop.server.http import http_server
from strop.server.rollout.app import BUCKET_PATH, build_app
from strop.server.rollout.replicas import Replicas

__all__ = ["serve_rollouts"]

# A trainer whose machine has vanished loses its claim after about a minute.
KEEP_ALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


def serve_rollouts(options: RolloutServerOptions) -> None:
    """Returns after Ctrl-C or SIGTERM. If an engine's process ends, so does the server."""
    key = api_key(options)
    with listen(options.host, options.port) as listener, suppress(KeyboardInterrupt):
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in KEEP_ALIVE.items():
            if hasattr(socket, name):
                listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, signal.default_int_handler)
        replicas = Replicas(options)
        try:
            asyncio.run(_serve(options, listener, key, replicas))
        finally:
            replicas.end()


async def _serve(
    options: RolloutServerOptions, listener: socket.socket, key: str | None, replicas: Replicas
) -> None:
    url = url_of(listener)
    say(f"Loading {options.model}, to serve rollouts at {url}")
    replicas.start()
    app = Guard(build_app(replicas), options, key, binary={BUCKET_PATH: BUCKET_BYTES + 2**10})
    server = http_server(app)
    serving = asyncio.ensure_future(server.serve([listener.dup()]))
    is_announced = False
    try:
        while not (server.should_exit or serving.done()):
            replicas.require_alive()
            if replicas.cards and not is_announced:
                say(f"Serving rollouts of {replicas.cards[0]['model']} at {url}")
                is_announced = True
            await asyncio.sleep(0.1)
    finally:
        replicas.is_stopping = server.should_exit = True
        await serving
