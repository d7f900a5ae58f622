"""The endpoints. They know which trainer holds the server, and which weights the engines have."""

import asyncio
from collections import defaultdict
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from strop.options.rollout import BASE_WEIGHTS, PROTOCOL
from strop.ranks import group_equal
from strop.server.address import is_loopback
from strop.server.errors import ApiError
from strop.server.rollout.fields import (
    BucketFields,
    GenerateFields,
    GroupFields,
    Prompt,
    TrainerFields,
    UpdateFields,
)
from strop.server.rollout.lines import streaming
from strop.server.rollout.replicas import BEAT, News, Replicas

BUCKET_PATH = "/weights/bucket"
MOST_COMPLETIONS = 2**16  # in one request
HANDOVER = 8  # beats for the claim of a trainer that has just ended to lapse


def build_app(replicas: Replicas) -> FastAPI:
    app, api = FastAPI(openapi_url=None), _Api(replicas)
    app.add_route("/health", api.health, ["GET"])
    for path, endpoint in {
        "/claim": api.claim,
        "/generate": api.generate,
        "/weights/reset": api.reset,
        "/weights/begin": api.begin,
        BUCKET_PATH: api.bucket,
        "/group/open": api.open_group,
        "/group/join": api.join_group,
    }.items():
        app.add_route(path, streaming(endpoint), ["POST"])
    for kind in ApiError, HTTPException:
        app.add_exception_handler(kind, lambda _, error: ApiError.of(error).response)
    return app


@dataclass(eq=False)
class _Upload:
    name: str
    weights: str
    buckets: int = 0


class _Api:
    def __init__(self, replicas: Replicas) -> None:
        self._replicas, self._ranks = replicas, range(replicas.count)
        self._holder: TrainerFields | None = None
        self._weights: str | None = BASE_WEIGHTS  # None from an update's start to its end
        self._upload: _Upload | None = None
        self._rendezvous: tuple[str, int] | None = None
        self._loads = [0] * replicas.count  # the most tokens that each has yet to write

    async def health(self, _: Request) -> Response:
        self._replicas.require_ready()
        return JSONResponse({"status": "ok"})

    async def claim(self, request: Request) -> News:
        """It lasts as long as its connection, so it ends however the trainer does."""
        mine = TrainerFields.read(request.scope["body"])
        self._replicas.require_ready()
        for _ in range(HANDOVER):
            if self._holder in (None, mine):
                break
            await asyncio.sleep(BEAT)
        if self._holder not in (None, mine):
            raise ApiError(409, "Another trainer is using it. Start a server for each run.")
        self._holder, cards = mine, self._replicas.cards
        try:
            state = {"weights": self._weights, "gpus": [card["gpu"] for card in cards]}
            yield cards[0] | state | {"protocol": PROTOCOL}
            while self._holder is mine and not self._replicas.is_stopping:
                await asyncio.sleep(BEAT)
        finally:
            if self._holder is mine:
                self._holder = self._upload = self._rendezvous = None
                self._replicas.tell("release")

    async def generate(self, request: Request) -> News:
        fields = GenerateFields.read(request.scope["body"])
        self._require_holder(fields.trainer)
        if fields.weights != self._weights:
            raise ApiError(409, "The server has other weights than these.", code="stale")
        if sum(prompt.options.n for prompt in fields.requests) > MOST_COMPLETIONS:
            raise ApiError(400, f"A request may ask for at most {MOST_COMPLETIONS} completions.")
        shares = self._balanced(fields.requests)
        owners = {number: rank for rank, share in shares.items() for number in share}
        left = [prompt.options.n for prompt in fields.requests]
        work = {rank: (share, fields.stop_ids, fields.stream) for rank, share in shares.items()}

        def release(number: int, count: int) -> None:
            left[number] -= count
            self._loads[owners[number]] -= count * fields.requests[number].options.max_new_tokens

        try:
            async with aclosing(self._replicas.ask("generate", work)) as all_news:
                async for news in all_news:
                    for sample in news["samples"] if news else ():
                        release(sample["request"], bool(sample["finish_reason"]))
                    yield news
        finally:
            for number, count in enumerate(left):
                release(number, count)

    def reset(self, request: Request) -> News:
        self._require_holder(TrainerFields.read(request.scope["body"]).trainer)
        self._weights, self._upload = None, _Upload("", BASE_WEIGHTS)
        return self._load(self._upload, "reset", None)

    def begin(self, request: Request) -> News:
        fields = UpdateFields.read(request.scope["body"])
        self._require_holder(fields.trainer)
        self._weights, self._upload = None, _Upload(fields.upload, fields.weights)
        return self._load(self._upload, "update", fields)

    def bucket(self, request: Request) -> News:
        query, upload, body = request.query_params, self._upload, request.scope["body"]
        self._require_holder(query.get("trainer"))
        given = query.get("upload"), query.get("index")
        if not upload or given != (upload.name, str(upload.buckets)):
            raise ApiError(409, "No update is waiting for this bucket.", code="stale")
        if not request.scope["is_binary"]:
            body = BucketFields.read(body)
            if body.handle and not (request.client and is_loopback(request.client.host)):
                raise ApiError(400, "weight_transport ipc needs a connection over loopback.")
        upload.buckets += 1
        return self._load(upload, "bucket", body)

    async def open_group(self, request: Request) -> News:
        self._require_holder(TrainerFields.read(request.scope["body"]).trainer)
        host = request.scope["server"][0]  # this machine's end of the connection
        self._rendezvous = None
        async with aclosing(self._replicas.ask("open", {0: host})) as all_news:
            async for news in all_news:
                self._rendezvous = (host, news["port"]) if news else None
                yield news

    def join_group(self, request: Request) -> News:
        fields = GroupFields.read(request.scope["body"])
        self._require_holder(fields.trainer)
        if not self._rendezvous:
            raise ApiError(409, "No process group has been opened.", code="stale")
        place, self._rendezvous = (*self._rendezvous, fields.backend), None
        return self._replicas.ask("join", dict.fromkeys(self._ranks, place))

    async def _load(self, upload: _Upload, kind: str, content: Any) -> News:
        loaded = 0
        async with aclosing(self._replicas.ask(kind, dict.fromkeys(self._ranks, content))) as news:
            async for item in news:
                loaded += bool(item and item["loaded"])
                yield None
        if loaded == len(self._ranks) and self._upload is upload:
            self._weights, self._upload = upload.weights, None
            yield {"weights": upload.weights}

    def _require_holder(self, trainer: str | None) -> None:
        self._replicas.require_ready()
        if not self._holder or self._holder.trainer != trainer:
            raise ApiError(409, "This trainer has not claimed the server.", code="stale")

    def _balanced(self, prompts: list[Prompt]) -> dict[int, dict[int, Prompt]]:
        equal = group_equal(prompt.prompt_ids for prompt in prompts)
        families = [{number: prompts[number] for number in numbers} for numbers in equal]
        shares = defaultdict[int, dict[int, Prompt]](dict)
        for family in sorted(families, key=_most_tokens, reverse=True):
            rank = min(self._ranks, key=self._loads.__getitem__)
            shares[rank] |= family
            self._loads[rank] += _most_tokens(family)
        return {rank: dict(sorted(share.items())) for rank, share in shares.items()}


def _most_tokens(prompts: dict[int, Prompt]) -> int:
    return sum(prompt.options.n * prompt.options.max_new_tokens for prompt in prompts.values())
