"""The trainer's side of `strop rollout`."""

from strop.data.renderer import Renderer
from strop.engine.protocol import Engine
from strop.engine.remote.engine import RemoteEngine
from strop.engine.remote.server import Server
from strop.options import TrainOptions
from strop.runs.source import Source

__all__ = ["connect"]


def connect(source: Source, renderer: Renderer, options: TrainOptions) -> Engine:
    """Waits for the server, and holds it until `close` or the end of this process."""
    server = Server(source, options)
    try:
        server.persist(lambda: None, needs_weights=False)
        return RemoteEngine(server, renderer, options)
    except BaseException:
        server.close()
        raise
