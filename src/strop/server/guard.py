"""Decides who gets in and with how much, and stops the work for a client that has left."""

import asyncio
import hmac
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from strop.options.serving import ListenOptions
from strop.server.address import is_loopback_url
from strop.server.errors import ApiError, queue_full
from strop.server.metrics import Metrics


class Guard:
    """ASGI middleware. It reads each POST's body into `scope["body"]`."""

    def __init__(
        self,
        app: ASGIApp,
        options: ListenOptions,
        key: str | None,
        metrics: Metrics | None = None,
        binary: dict[str, int] | None = None,
    ) -> None:
        """`binary` has the paths that also take bytes, with the most that each takes."""
        self._binary = binary or {}
        self._app, self._options, self._metrics = app, options, metrics
        self._key = key.encode() if key else None
        self._posts = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        try:
            if not self._key:
                _refuse_web_pages(headers)
            elif scope["path"] != "/health":
                _check_key(headers, self._key)
            if scope["method"] == "POST":
                await self._post(scope, receive, send, headers)
            else:
                await self._app(scope, receive, send)
        except ApiError as error:
            if self._metrics:
                self._metrics.errors.labels(error.status).inc()
            await error.response(scope, receive, send)
        except ClientDisconnect:
            pass

    async def _post(self, scope: Scope, receive: Receive, send: Send, headers: Headers) -> None:
        # A page may post forms and plain text to any address, but neither JSON nor bytes.
        kind = headers.get("content-type", "").partition(";")[0].strip().lower()
        scope["is_binary"] = kind == "application/octet-stream" and scope["path"] in self._binary
        if kind != "application/json" and not scope["is_binary"]:
            raise ApiError(415, "Send JSON, with the header Content-Type: application/json.")
        if self._posts >= self._options.max_queue_size:
            raise queue_full()
        self._posts += 1
        try:
            scope["body"] = await self._body(Request(scope, receive))
            await self._until_client_leaves(scope, receive, send)
        finally:
            self._posts -= 1

    async def _body(self, request: Request) -> bytearray:
        limit, body = self._options.max_body_bytes, bytearray()
        too_large = ApiError(413, f"The request is larger than max_body_bytes, {limit:,}.")
        if request.scope["is_binary"]:
            limit = self._binary[request.scope["path"]]
            too_large = ApiError(413, f"The request is larger than {limit:,} bytes.")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
        return body

    async def _until_client_leaves(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.ensure_future(self._app(scope, receive, send))
        left = asyncio.ensure_future(receive())  # all that can follow the body is a disconnect
        left.add_done_callback(lambda _: work.cancel())
        try:
            with suppress(asyncio.CancelledError):
                await work
        finally:
            left.cancel()


def _check_key(headers: Headers, key: bytes) -> None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if not hmac.compare_digest(given.strip().encode("latin-1"), key) or scheme.lower() != "bearer":
        raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")


def _refuse_web_pages(headers: Headers) -> None:
    """A site can point its own name at loopback, and so get past the browser's origin check."""
    urls = f"//{headers.get('host', '')}", headers.get("origin", "//localhost")
    if not all(map(is_loopback_url, urls)):
        raise ApiError(403, "Without an API key, the Host and any Origin must be on loopback.")
