import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from strop.server.address import BACKLOG

KEEP_ALIVE = 75  # seconds: longer than clients', so that they never reuse a connection as it closes
PATIENCE = 3  # seconds for the last replies to be sent
MOST_HEADER_BYTES = 2**20


class _Protocol(HttpToolsProtocol):
    """httptools would gather a URL or a header of any length."""

    _header_bytes: int | None = None  # None outside the headers

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._header_bytes = 0

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        super().on_headers_complete()

    def data_received(self, data: bytes | memoryview) -> None:
        super().data_received(data)
        if self._header_bytes is not None and not self.transport.is_closing():
            self._header_bytes += len(data)
            if self._header_bytes > MOST_HEADER_BYTES:
                self.send_400_response(f"The URL and headers are over {MOST_HEADER_BYTES:,} bytes.")


def http_server(app: ASGIApp, has_lifespan: bool = False) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=_Protocol,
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
