"""The engine thread, when the model fails under it."""

import asyncio
import threading
from contextlib import suppress

import httpx
import pytest

import strop
from strop.options.serving import ServeOptions
from strop.server.app import build_app
from strop.server.guard import Guard
from strop.server.lanes import WritingLane
from strop.server.metrics import Metrics
from strop.server.worker import Worker

POISON = [9, 9, 9]


@pytest.fixture
def engine(llama):
    return strop.load(llama, dtype="float32")


def with_server(engine, work):
    metrics, done = Metrics(), threading.Event()
    worker = Worker(8, metrics)
    app = Guard(build_app(worker, metrics), ServeOptions(model="-"), None, metrics)

    def run_engine():
        with suppress(SystemExit):
            worker.run([WritingLane("tiny", metrics, engine)], lambda: not done.is_set())

    async def run():
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            assert (await http.get("/health")).status_code == 503
            threading.Thread(target=run_engine, daemon=True).start()
            while not (await http.get("/health")).is_success:
                await asyncio.sleep(0.01)
            await work(http)

    try:
        asyncio.run(run())
    finally:
        done.set()


def complete(http, prompt, **fields):
    fields |= {"prompt": prompt, "temperature": 0, "max_tokens": 30, "ignore_eos": True}
    return http.post("/v1/completions", json=fields)


def fail_on_poison(engine, monkeypatch, error):
    logits = engine.runner.logits

    def failing(spans, *rest, **keywords):
        if any(span.sequence.token_ids[:3] == POISON and span.end > 9 for span in spans):
            raise error
        return logits(spans, *rest, **keywords)

    monkeypatch.setattr(engine.runner, "logits", failing)


@pytest.mark.parametrize("max_step_tokens", [2048, 4])  # with 4, a prompt takes several steps
def test_a_step_that_fails_ends_only_the_request_that_caused_it(
    llama, max_step_tokens, monkeypatch, caplog
):
    engine = strop.load(llama, dtype="float32", max_step_tokens=max_step_tokens)
    groups = engine.generate(["a" * 20, "b"], temperature=0, max_new_tokens=30, ignore_eos=True)
    fail_on_poison(engine, monkeypatch, RuntimeError("out of memory"))

    async def work(http):
        first, whole, streamed, last = await asyncio.gather(
            complete(http, "a" * 20, n=2),
            complete(http, POISON),
            complete(http, POISON, stream=True),
            complete(http, "b"),
        )
        texts = [choice["text"] for reply in (first, last) for choice in reply.json()["choices"]]
        assert texts == [groups[0][0].text] * 2 + [groups[1][0].text]
        assert whole.status_code == 500 and "out of memory" in caplog.text
        assert '{"error":{"message":"The server failed' in streamed.text
        assert engine.cache_use()[0] == 0 and (await http.get("/health")).is_success

    with_server(engine, work)


def test_health_fails_once_the_engine_thread_has_died(engine, monkeypatch):
    fail_on_poison(engine, monkeypatch, SystemExit())

    async def work(http):
        assert (await complete(http, POISON)).status_code == 503
        assert (await http.get("/health")).status_code == 503

    with_server(engine, work)
