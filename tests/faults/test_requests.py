"""Requests that are too large, too deep or wrong a million times over, to both servers."""

import json
import select
import socket
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from rollout_servers import RolloutServer

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]
CAP, ENDLESS, MANY = 2**28, 2**30, 300_000
KEYS = {f"k{number}": 0 for number in range(MANY)}
GENERATE = {"trainer": "a", "weights": "base", "stop_ids": []}
WRONG = {
    "serve": [
        ("/v1/completions", {"prompt": [0.5] * MANY * 2}),
        ("/v1/completions", {"prompt": [[""] * 500] * 2000}),
        ("/v1/completions", {"prompt": "a " * MANY * 6}),
        ("/v1/completions", {"prompt": "a"} | KEYS),
        ("/v1/completions", {"prompt": "a", "logit_bias": KEYS}),
        ("/v1/chat/completions", {"messages": [0] * MANY * 4}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a " * MANY * 6}]}),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "a"}], "metadata": KEYS},
        ),
    ],
    "rollout": [
        ("/generate", GENERATE | {"requests": [{}] * MANY * 2}),
        ("/generate", GENERATE | {"requests": [{"prompt_ids": [""] * MANY * 4, "options": {}}]}),
    ],
}


def peak_memory(server):
    lines = Path(f"/proc/{server.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def send_without_end(server, start, piece):
    """How much the server took before it answered or hung up."""
    sent = 0
    with socket.create_connection(("127.0.0.1", server.port), 300) as link:
        link.sendall(start)
        with suppress(ConnectionError):
            while sent < ENDLESS and not select.select([link], [], [], 0)[0]:
                link.sendall(piece)
                sent += len(piece)
    return sent


@pytest.fixture(params=WRONG)
def server(request, llama, tmp_path):
    flags = "--model", llama, "--dtype", "float32", "--kv_cache_tokens", "1024"
    command = [sys.executable, "-m", "strop", request.param, *flags]
    server = RolloutServer(command, None, tmp_path / "log")
    try:
        server.start()
        yield server, WRONG[request.param]
    finally:
        server.kill()
    assert "Traceback" not in server.log.read_text()


def test_refusals_take_little_memory_and_the_server_goes_on(server):
    server, wrong = server
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # resets the peak
    before, path = peak_memory(server), wrong[0][0]
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n".encode()
    chunked, block = head + b"Transfer-Encoding: chunked\r\n\r\n", b"a" * 2**16
    for start, piece in (
        (b"GET /", block),
        (head + b"X: ", block),
        (head + b"Content-Length: %d\r\n\r\n" % ENDLESS, block),
        (chunked, b"10000\r\n" + block + b"\r\n"),
    ):
        assert send_without_end(server, start, piece) < ENDLESS / 4, start
    bodies = [(path, "[" * 10**6), *((path, json.dumps(body)) for path, body in wrong)]
    with httpx.Client(base_url=server.url, timeout=300, trust_env=False) as client:
        for path, body in bodies:
            reply = client.post(path, content=body, headers={"Content-Type": "application/json"})
            print(body[:40], reply.elapsed, (peak_memory(server) - before) >> 20, reply.text[:150])
            assert reply.status_code == 400, reply.text
    assert peak_memory(server) - before < CAP
    assert server.is_ready()
