"""The endpoints."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from strop.errors import StropError, suggestion
from strop.inference.tasks import Classifier, Embedder, Reranker
from strop.server import tasks
from strop.server.errors import ApiError
from strop.server.fields import (
    ChatFields,
    CompletionFields,
    EmbeddingFields,
    InputFields,
    RerankFields,
)
from strop.server.jobs import Job, Lane
from strop.server.lanes import ReadingLane, WritingLane
from strop.server.metrics import Metrics
from strop.server.prompts import Prompts, chat_prompts, completion_prompts
from strop.server.replies import Reply, json_response
from strop.server.worker import Worker

SMALL_BODY = 8192  # bytes that are tokenized sooner than another thread could take them over
_ENDPOINT_OF = {Embedder: "/v1/embeddings", Classifier: "/v1/classify", Reranker: "/v1/rerank"}


def build_app(worker: Worker, metrics: Metrics) -> FastAPI:
    app = FastAPI(openapi_url=None)  # its pages would load scripts from elsewhere
    api = _Api(worker, metrics)
    for method, paths, endpoint in (
        ("POST", "/v1/chat/completions", api.chat),
        ("POST", "/v1/completions", api.complete),
        ("POST", "/v1/embeddings", api.embed),
        ("POST", "/v1/rerank /v2/rerank /rerank", api.rerank),
        ("POST", "/v1/classify /classify", api.classify),
        ("GET", "/v1/models", api.models),
        ("GET", "/v1/models/{name:path}", api.model),
        ("GET", "/health", api.health),
        ("GET", "/metrics", api.metrics),
    ):
        for path in paths.split():
            app.add_route(path, endpoint, [method])
    for kind in ApiError, StropError, HTTPException, Exception:
        app.add_exception_handler(kind, api.refuse)
    return app


class _Api:
    def __init__(self, worker: Worker, metrics: Metrics) -> None:
        self._worker, self._metrics, self._started = worker, metrics, int(time.time())

    async def chat(self, request: Request) -> Response:
        return await self._write(request, ChatFields, chat_prompts)

    async def complete(self, request: Request) -> Response:
        return await self._write(request, CompletionFields, completion_prompts)

    async def embed(self, request: Request) -> Response:
        return await self._read(request, EmbeddingFields, Embedder, tasks.embeddings)

    async def classify(self, request: Request) -> Response:
        return await self._read(request, InputFields, Classifier, tasks.classes)

    async def rerank(self, request: Request) -> Response:
        return await self._read(request, RerankFields, Reranker, tasks.ranking)

    async def models(self, _: Request) -> Response:
        cards = [self._card(lane) for lane in self._worker.require_ready().values()]
        return json_response({"object": "list", "data": cards})

    async def model(self, request: Request) -> Response:
        return json_response(self._card(self._lane(request.path_params["name"])))

    async def health(self, _: Request) -> Response:
        self._worker.require_ready()
        return json_response({"status": "ok"})

    async def metrics(self, _: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def refuse(self, _: Request, cause: Exception) -> Response:
        error = ApiError.of(cause)
        self._metrics.errors.labels(error.status).inc()
        return error.response

    async def _write(
        self,
        request: Request,
        schema: type[ChatFields | CompletionFields],
        prompts_of: Callable[..., Prompts],
    ) -> Response:
        fields = schema.read(request.scope["body"])
        if fields.stream_options and not fields.stream:
            raise ApiError(400, "stream_options needs stream to be true.", "stream_options")
        if not isinstance(lane := self._lane(fields.model), WritingLane):
            raise _wrong_endpoint(lane)
        prepare = partial(prompts_of, fields, lane.engine, lane.dialect)
        is_quick = len(request.scope["body"]) < SMALL_BODY and not fields.may_force_a_format
        prompts = prepare() if is_quick else await asyncio.to_thread(prepare)
        return Reply(self._worker, lane, fields, prompts)

    async def _read(
        self,
        request: Request,
        schema: type[InputFields | RerankFields],
        kind: type,
        written: Callable[..., dict[str, Any]],
    ) -> Response:
        fields = schema.read(request.scope["body"])
        lane = self._lane(fields.model)
        if not isinstance(lane, ReadingLane) or not isinstance(lane.task, kind):
            raise _wrong_endpoint(lane)
        task = lane.task
        encoded = await asyncio.to_thread(tasks.encode, task, fields)
        job, parts = Job(lane, encoded, 1, sum(map(len, encoded))), list[np.ndarray]()
        with self._worker.running(job):
            while sum(map(len, parts)) < len(encoded):
                parts += await job.results()
        usage = {"prompt_tokens": job.prompt_tokens, "total_tokens": job.prompt_tokens}
        reply = written(task, fields, np.concatenate(parts))
        return json_response(reply | {"model": lane.name, "usage": usage})

    def _lane(self, name: str | None) -> Lane:
        lanes = self._worker.require_ready()
        if name is None:
            return next(iter(lanes.values()))
        if name not in lanes:
            hint = suggestion(name[:200], lanes) or " /v1/models lists those that are."
            message = f"The model {name!r:.200} is not served here.{hint}"
            raise ApiError(404, message, "model", "model_not_found")
        return lanes[name]

    def _card(self, lane: Lane) -> dict[str, Any]:
        card = {"id": lane.name, "object": "model", "created": self._started, "owned_by": "strop"}
        return card | {"max_model_len": lane.longest}


def _wrong_endpoint(lane: Lane) -> ApiError:
    task = lane.task if isinstance(lane, ReadingLane) else None
    paths = (path for kind, path in _ENDPOINT_OF.items() if isinstance(task, kind))
    path = next(paths, "/v1/chat/completions and /v1/completions")
    return ApiError(400, f"With its task_type, the model {lane.name} answers at {path}.", "model")
