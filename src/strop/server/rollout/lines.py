"""Replies that are written while the engines work."""

import json
from collections.abc import Callable
from contextlib import aclosing
from typing import Any

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from strop.server.errors import ApiError
from strop.server.rollout.replicas import News

_START, _BODY = "http.response.start", "http.response.body"


def streaming(endpoint: Callable[[Request], News]) -> Callable[[Request], Any]:
    async def respond(request: Request) -> Response:
        return _Lines(endpoint(request))

    return respond


class _Lines(Response):
    """JSON lines. An empty one is a sign of life, so that a long wait is not taken for a hang."""

    def __init__(self, news: News) -> None:
        super().__init__()
        self._news = news

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_started, last = False, dict[str, Any](done=True)
        try:
            async with aclosing(self._news):
                async for item in self._news:
                    if not has_started:
                        headers = [(b"content-type", b"application/x-ndjson")]
                        await send({"type": _START, "status": 200, "headers": headers})
                        has_started = True
                    await send({"type": _BODY, "body": _line(item), "more_body": True})
        except ApiError as error:
            if not has_started:
                raise
            last = error.body | {"status": error.status}
        await send({"type": _BODY, "body": _line(last)})


def _line(item: dict[str, Any] | None) -> bytes:
    return (json.dumps(item, separators=(",", ":")) if item else "").encode() + b"\n"
