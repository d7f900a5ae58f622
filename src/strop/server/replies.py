"""Runs a generation job, and sends its reply whole or as server-sent events."""

import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from strop.server.choices import ChatChoice, Choice, TextChoice
from strop.server.errors import ApiError
from strop.server.fields import ChatFields, CompletionFields
from strop.server.jobs import Job
from strop.server.lanes import WritingLane
from strop.server.prompts import Prompts
from strop.server.worker import Worker

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the chunks back
]


def json_response(content: Any) -> Response:
    return Response(to_json(content), media_type="application/json")


class Reply(Response):
    """The job lives inside `__call__`, so that cancelling that at any point ends it."""

    def __init__(
        self,
        worker: Worker,
        lane: WritingLane,
        fields: ChatFields | CompletionFields,
        prompts: Prompts,
    ) -> None:
        super().__init__()
        self._worker, self._fields = worker, fields
        self._choices = _choices(lane, fields, prompts)
        prompt_tokens = sum(len(request.prompt_ids) for request in prompts.requests)
        self._job = Job(lane, prompts.requests, len(self._choices), prompt_tokens)
        if prompts.new_reader:
            prefix, kind = "chatcmpl", "chat.completion" + ".chunk" * fields.stream
        else:
            prefix, kind = "cmpl", "text_completion"
        self._head: dict[str, Any] = {
            "id": f"{prefix}-{secrets.token_hex(16)}",
            "object": kind,
            "created": int(time.time()),
            "model": lane.name,
        }
        self._has_started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._fields.stream:
            await self._stream(send)
            return
        await self._run(None)
        choices = [choice.piece(streams=False) for choice in self._choices]
        whole = self._head | {"choices": choices, "usage": self._usage()}
        await json_response(whole)(scope, receive, send)

    async def _run(self, show: Callable[[list[Choice]], Awaitable[None]] | None) -> None:
        job, choices, start = self._job, self._choices, time.monotonic()
        with self._worker.running(job):
            updates, unfinished = await job.results(), len(choices)
            job.lane.metrics.first_token.labels(job.lane.name).observe(time.monotonic() - start)
            while True:
                changed = {}
                for update in updates:
                    changed[update.choice] = choice = choices[update.choice]
                    choice.add(update)
                    unfinished -= bool(update.finish_reason)
                if show:
                    await show(list(changed.values()))
                if not unfinished:
                    return
                updates = await job.results()

    async def _stream(self, send: Send) -> None:
        """The status waits for the first token, since the engine may yet refuse the request."""
        wants_usage = self._fields.stream_options and self._fields.stream_options.include_usage
        head = self._head | ({"usage": None} if wants_usage else {})
        opening = b"data: " + to_json(head)[:-1] + b',"choices":['

        async def show(changed: list[Choice]) -> None:
            if not self._has_started:
                self._has_started = True
                await send(
                    {"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS}
                )
            pieces = [piece for choice in changed if (piece := choice.piece(streams=True))]
            if body := b"".join([opening + to_json(piece) + b"]}\n\n" for piece in pieces]):
                await send({"type": "http.response.body", "body": body, "more_body": True})

        try:
            await self._run(show)
            last = _event(head | {"choices": [], "usage": self._usage()}) if wants_usage else b""
        except ApiError as error:
            if not self._has_started:
                raise
            last = _event(error.body)
        await send({"type": "http.response.body", "body": last + b"data: [DONE]\n\n"})

    def _usage(self) -> dict[str, int]:
        read, written = self._job.prompt_tokens, sum(choice.tokens for choice in self._choices)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _choices(
    lane: WritingLane, fields: ChatFields | CompletionFields, prompts: Prompts
) -> list[Choice]:
    # A chat asks with true, and a completion with any number, 0 included.
    spelling = None if fields.logprobs is None or fields.logprobs is False else lane.spelling
    if prompts.new_reader:
        return [ChatChoice(index, spelling, prompts.new_reader()) for index in range(fields.n)]
    echoes = prompts.echoes or [""] * len(prompts.requests)
    return [TextChoice(i, spelling, echoes[i // fields.n]) for i in range(len(echoes) * fields.n)]


def _event(content: dict[str, Any]) -> bytes:
    return b"data: " + to_json(content) + b"\n\n"
