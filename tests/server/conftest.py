import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families


@dataclass
class Server:
    process: subprocess.Popen
    log: object
    url: str
    client: openai.OpenAI
    http: httpx.Client

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [s for family in families for s in family.samples if s.name == f"strop_{name}"]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def wait_for(self, name, value, **labels):
        until(lambda: self.metric(name, **labels) == value)

    def wait_until_ready(self):
        until(lambda: self.process.poll() is not None or self.http.get("/health").is_success)
        assert self.process.poll() is None, self.log.read_text()


def until(condition):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


@pytest.fixture(scope="session")
def serving(tmp_path_factory):
    """Runs `strop serve` in a process of its own, on a free port."""

    @contextmanager
    def run(model, *flags, key="", waits=True):
        log = tmp_path_factory.mktemp("server") / "log"
        command = [sys.executable, "-m", "strop", "serve", "--model", model, "--port", 0, *flags]
        with log.open("w") as output:
            process = subprocess.Popen(
                map(str, command), stderr=output, env=os.environ | {"STROP_API_KEY": key}
            )
        try:
            until(lambda: process.poll() is not None or re.search(r"http:\S+\n", log.read_text()))
            assert process.poll() is None, log.read_text()
            url = re.search(r"http://127.0.0.1:\d+", log.read_text())[0]
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            with (
                openai.OpenAI(base_url=f"{url}/v1", api_key=key or "-", max_retries=0) as client,
                httpx.Client(base_url=url, headers=headers, timeout=300) as http,
            ):
                server = Server(process, log, url, client, http)
                if waits:
                    server.wait_until_ready()
                yield server
        finally:
            process.kill()
            process.wait()
        assert "Traceback" not in log.read_text(), log.read_text()

    return run
