"""Decides who gets the page, and tells the browser to load nothing from elsewhere."""

import base64
import hmac
from contextlib import suppress

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from strop.server.address import is_loopback_url

POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'none'"


class Guard:
    """ASGI middleware. Gradio's own login would leave some of its routes open."""

    def __init__(self, app: ASGIApp, password: str | None) -> None:
        self._app, self._password = app, password

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["content-security-policy"] = POLICY
            await send(message)

        refusal = self._refusal(Headers(scope=scope)) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send_with_policy)

    def _refusal(self, headers: Headers) -> Response | None:
        host = headers.get("host", "")
        # A browser adds the password to another site's requests too.
        if headers.get("origin", f"//{host}").partition("//")[2] != host:
            return PlainTextResponse("Requests from other sites are refused.", 403)
        if self._password:
            if hmac.compare_digest(_password_in(headers), self._password.encode()):
                return None
            asking = {"www-authenticate": 'Basic realm="Strop", charset="UTF-8"'}
            return PlainTextResponse("The password is missing or wrong.", 401, asking)
        if is_loopback_url(f"//{host}"):  # a site can point its own name at loopback
            return None
        return PlainTextResponse("Without a password, the Host must be on loopback.", 403)


def _password_in(headers: Headers) -> bytes:
    with suppress(ValueError):
        encoded = headers.get("authorization", "").removeprefix("Basic ")
        return base64.b64decode(encoded).partition(b":")[2]
    return b""
