"""`strop rollout` and its client, with real server processes."""

import json
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace

import httpx
import psutil
import pytest
import torch

import strop
from rollout_servers import is_gone, rollout_server, until
from strop.data.renderer import Renderer
from strop.engine import Request, engine_for
from strop.engine.remote import connect
from strop.errors import StropError
from strop.options import SamplingOptions
from strop.runs.source import locate
from support import END, chat, train_options, trainable_model

PROMPTS = [list(range(10, 80)), [5, 6, 7], chat("Hello"), [5, 6, 7]]
FLAGS = "--dtype", "float32", "--device", "cpu"
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def server(llama):
    with rollout_server(llama, *FLAGS, waits=False) as running:  # the first client has to wait
        yield running


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    """So that a tiny model takes several, and tensors are cut in the middle of a number."""
    monkeypatch.setattr("strop.engine.remote.buckets.BUCKET_BYTES", 50_001)
    monkeypatch.delenv("STROP_API_KEY", raising=False)


def connected(model, server, **settings):
    options = train_options(model, vllm_server_port=server.port, **settings)
    return closing(connect(locate(options), Renderer(locate(options), options), options))


def tuned(llama, tuner):
    model = trainable_model(llama, tuner_type=tuner)
    return stepped(model), engine_for(model, train_options(llama))


def stepped(model):
    for master in model.weights.masters.values():
        master.data += 0.02 * torch.randn_like(master)
    model.weights.publish()
    return model


def sample(engine, **options):
    groups = engine.generate(PROMPTS, **{"n": 3, "seed": 1, "max_new_tokens": 10} | options)
    return [one for group in groups for one in group]


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert one.logprobs == pytest.approx(other.logprobs, abs=1e-4)
        assert [[t for t, _ in top] for top in one.top_logprobs] == [
            [t for t, _ in top] for top in other.top_logprobs
        ]
        rest = {"logprobs": [], "top_logprobs": []}
        assert replace(one, **rest) == replace(other, **rest)


def test_it_draws_what_a_local_engine_draws(llama, server, monkeypatch):
    for name in "HTTP_PROXY", "ALL_PROXY", "http_proxy":
        monkeypatch.setenv(name, "unusable://proxy")
    local, threads = strop.load(llama, dtype="float32"), set(threading.enumerate())
    with connected(llama, server) as engine:
        for options in (
            {},
            {"temperature": 0.7, "top_p": 0.8, "top_logprobs": 2, "repetition_penalty": 1.2},
            {"stop": ["a", "b", "c"], "max_new_tokens": 40},
            {"logit_bias": {END: 4}, "min_new_tokens": 2},
        ):
            assert_same(sample(engine, **options), sample(local, **options))
        deltas = list(engine.stream(PROMPTS[:1], seed=1, max_new_tokens=30, ignore_eos=True))
        ((whole,),) = local.generate(PROMPTS[:1], seed=1, max_new_tokens=30, ignore_eos=True)
        assert "".join(delta.text for delta in deltas) == whole.text
        assert_same([deltas[-1].completion], [whole])
        assert sample(engine, seed=None) != sample(engine, seed=None)
    assert set(threading.enumerate()) <= threads
    with pytest.raises(StropError, match="closed"):
        sample(engine)


def test_requests_join_those_that_run(llama, server):
    def request(count, n=1):
        return Request([5, 6], SamplingOptions(n=n, max_new_tokens=count, ignore_eos=True))

    with connected(llama, server) as engine, engine.session() as session:
        (long,) = session.submit([request(500, n=200)], streams_text=True)
        while not long[0].logprobs:
            session.step()
        ((short,),) = session.submit([request(2)])
        while not short.completion:
            session.step()
        assert not long[0].completion


@pytest.mark.parametrize(
    ("tuner", "transport"),
    [("lora", "http"), ("full", "http"), ("full", "broadcast"), ("prefix", "broadcast")],
)
def test_it_follows_updates(llama, server, tuner, transport):
    model, local = tuned(llama, tuner)
    with connected(llama, server, weight_transport=transport) as engine:
        for _ in range(2):
            engine.load_weights(stepped(model).weight_update())
            assert_same(found := sample(engine), sample(local))
            assert found[0].weight_version == model.weights.version.updates
        assert not torch.distributed.is_initialized()
        sockets = [s for p in server.descendants() for s in p.net_connections()]
        assert {s.laddr.ip for s in sockets} <= {"127.0.0.1", "::ffff:127.0.0.1"}, sockets
        assert sockets or (tuner, transport) != ("full", "broadcast")


def test_one_trainer_at_a_time(llama, server):
    model, local = tuned(llama, "full")
    with connected(llama, server) as first:
        first.load_weights(model.weight_update())
        with pytest.raises(StropError, match="Another trainer"):
            connected(llama, server)
        assert_same(sample(first), sample(local))
    with connected(llama, server) as second:
        assert_same(sample(second), sample(strop.load(llama, dtype="float32")))


def test_the_wrong_server_is_refused(llama, tiny, server):
    for model, settings, message in (
        (tiny("mistral"), {}, "not those of this run's base model"),
        (llama, {"quantization_bit": 4}, "quantization_bit none, and this run has 4"),
        (llama, {"weight_transport": "ipc"}, "ipc needs the trainer and the server on GPUs"),
    ):
        with pytest.raises(StropError, match=message):
            connected(model, server, **settings)


def test_a_bad_update_is_not_sampled_from(llama, server):
    model, local = tuned(llama, "full")
    tensors = list((update := model.weight_update()).tensors)

    def breaking():
        yield tensors[0]
        raise OSError

    with connected(llama, server, weight_transport="broadcast") as engine:
        for broken in tensors[:-1], [tensors[0], *tensors], breaking():
            with pytest.raises((StropError, OSError)):
                engine.load_weights(replace(update, tensors=broken))
            with pytest.raises(StropError):
                sample(engine)
        engine.load_weights(model.weight_update())
        assert_same(sample(engine), sample(local))


@contextmanager
def by_hand(server):
    """Posts as a trainer that has claimed the server, and gives a reply's last line."""
    until(server.is_ready)
    with httpx.Client(base_url=server.url, trust_env=False, timeout=300) as http:

        def post(path, body=None, **query):
            if isinstance(body, bytes):
                kind = {"content-type": "application/octet-stream"}
                reply = http.post(path, content=body, headers=kind, params=query | own)
            else:
                reply = http.post(path, json=own | (body or {}))
            return json.loads(reply.text.splitlines()[-1])

        own = {"trainer": "me"}
        with http.stream("POST", "/claim", json=own) as claim:
            assert claim.status_code == 200
            yield post


def test_bad_requests_are_refused(server):
    entry = {"name": "model.norm.weight", "dtype": "float32", "shape": [64]}
    update = {"weights": "w", "upload": "u", "version": 1, "tensors": [entry]}
    prompt = {"prompt_ids": [5], "options": {"max_new_tokens": 1}}
    generate = {"weights": "w", "requests": [prompt], "stop_ids": []}
    lora = {"peft_type": "LORA", "r": 2}
    with by_hand(server) as post:

        def refusal(*arguments, **query):
            return post(*arguments, **query)["error"]["message"]

        assert post("/weights/begin", update) == {"done": True}
        for weights in "w", "base":  # it is half received
            assert "other weights" in refusal("/generate", generate | {"weights": weights})
        assert "not claimed" in refusal("/generate", generate | {"trainer": "other"})
        assert "No update is waiting" in refusal("/weights/bucket", b"", upload="u", index=1)
        assert "safetensors" in refusal("/weights/bucket", b"not that", upload="u", index=0)
        assert "larger" in refusal("/weights/bucket", bytes(2**26 + 2**11))
        assert "Send JSON" in refusal("/generate", b"")
        assert "'host' is not supported" in refusal("/group/open", {"host": "127.0.0.1"})
        for config, message in (
            ({"peft_type": "XLORA"}, "LORA or PREFIX_TUNING"),
            (lora | {"megatron_core": "other"}, "sets megatron_core"),
            (lora | {"corda_config": {"cache_file": "file"}}, "sets corda_config"),
        ):
            assert message in refusal("/weights/begin", update | {"adapter_config": config})
        assert post("/weights/reset") == {"done": True}
        generate["weights"] = "base"
        for changes, message in (
            ({"prompt_ids": [999]}, "token id outside"),
            ({"options": {"n": 10**9}}, "at most"),
            ({"options": {"temperature": -1}}, "not valid"),
        ):
            assert message in refusal("/generate", generate | {"requests": [prompt | changes]})
        assert post("/generate", generate) == {"done": True}


@slow
@pytest.mark.parametrize("frozen", ["server", "engine"])
def test_a_frozen_server_is_given_up_on(llama, server, frozen):
    own = psutil.Process(server.process.pid)
    until(server.is_ready)
    processes = [own] if frozen == "server" else server.descendants()
    model, local = tuned(llama, "full")
    with connected(llama, server, vllm_server_timeout=3, weight_transport="broadcast") as engine:
        engine.load_weights(model.weight_update())
        try:
            for process in processes:
                process.suspend()
            started = time.monotonic()
            with pytest.raises(StropError, match="out of reach for 3 seconds"):
                sample(engine) if frozen == "engine" else engine.load_weights(model.weight_update())
            assert 2.5 < time.monotonic() - started < 8
        finally:
            for process in processes:
                process.resume()
        if frozen == "server":  # an update that failed is never sampled from
            with pytest.raises(StropError, match="until load_weights"):
                sample(engine)
            engine.load_weights(model.weight_update())
        assert_same(sample(engine), sample(local))


@slow
def test_a_long_generation_is_no_timeout(llama, server):
    until(server.is_ready)
    options = SamplingOptions(n=10_000, max_new_tokens=500, ignore_eos=True)
    with connected(llama, server, vllm_server_timeout=2) as engine:
        with engine.session() as session:
            session.submit([Request([5], options)])
            started = time.monotonic()
            while time.monotonic() - started < 5:
                session.step()
            assert session.unfinished
        assert len(sample(engine)) == 12  # which would wait for minutes, had it not been cancelled


@slow
def test_two_engines_with_limits_and_a_key(llama, monkeypatch):
    flags = "--data_parallel_size", 2, "--vllm_max_model_len", 100, "--gpu_memory_utilization", 0.1
    model, local = tuned(llama, "full")
    local.renderer.context_length = 100
    with rollout_server(llama, *FLAGS, *flags, key="secret") as server:
        with pytest.raises(StropError, match="Set STROP_API_KEY"):
            connected(llama, server)
        monkeypatch.setenv("STROP_API_KEY", "secret")
        with connected(llama, server, weight_transport="broadcast") as engine:
            engine.load_weights(model.weight_update())
            assert_same(sample(engine, max_new_tokens=50), sample(local, max_new_tokens=50))

            engines = [p for p in server.descendants() if "spawn_main" in str(p.cmdline())]
            assert len(engines) == 2
            engines[0].kill()
            assert server.process.wait(60) == 2
            assert "An engine's process ended" in server.log.read_text()
            assert all(map(is_gone, engines))


@slow
def test_an_update_survives_a_restart_in_its_middle(llama, server, monkeypatch):
    model, local = tuned(llama, "full")
    with connected(llama, server, weight_transport="broadcast") as engine:
        link, call = engine.server.link, engine.server.link.call

        def dying(path, body, **query):
            if query.get("index") == 2:
                monkeypatch.setattr(link, "call", call)
                server.kill()
                server.start(waits=False)
            return call(path, body, **query)

        monkeypatch.setattr(link, "call", dying)
        engine.load_weights(model.weight_update())  # whose tensors can be read only once
        assert link.call is call
        assert_same(sample(engine), sample(local))


@slow
def test_a_stream_goes_on_after_a_restart_without_the_trainer(llama, server):
    model, local = tuned(llama, "lora")
    options = {"n": 64, "seed": 0, "max_new_tokens": 400, "ignore_eos": True, "top_k": 1}
    ((expected, *_),) = local.generate([[5, 6]], **options | {"n": 1})
    with connected(llama, server) as engine, ThreadPoolExecutor(1) as background:
        engine.load_weights(model.weight_update())
        stepped(model)  # training goes on
        deltas = [next(stream := engine.stream([[5, 6]], **options))]
        server.kill()
        rest = background.submit(list, stream)
        server.start(waits=False)
        deltas += rest.result()
    assert "".join(delta.text for delta in deltas if delta.sample == 0) == expected.text
    assert_same([d.completion for d in deltas if d.completion], [expected] * 64)


@slow
def test_a_killed_trainer_loses_its_claim_and_sigterm_ends_all(llama, server):
    until(server.is_ready)
    code = f"""import httpx, time
with httpx.stream("POST", "{server.url}/claim", json={{"trainer": "x"}}, trust_env=False) as reply:
    print(reply.status_code, flush=True)
    time.sleep(300)"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as trainer:
        status = trainer.stdout.readline()
        trainer.kill()
    assert status == b"200\n"
    with connected(llama, server):
        descendants = server.descendants()
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
    until(lambda: all(map(is_gone, descendants)), 60)
    assert "Traceback" not in server.log.read_text()
    server.start(waits=False)
