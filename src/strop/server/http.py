import uvicorn
from starlette.types import ASGIApp

from strop.server.address import BACKLOG

KEEP_ALIVE = 75  # seconds: longer than clients', so that they never reuse a connection as it closes
PATIENCE = 3  # seconds for the last replies to be sent


def http_server(app: ASGIApp, has_lifespan: bool = False) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        ws="none",
        lifespan="on" if has_lifespan else "off",
        proxy_headers=False,
        access_log=False,
        log_level="warning",
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE,
        timeout_graceful_shutdown=PATIENCE,
    )
    return uvicorn.Server(config)
