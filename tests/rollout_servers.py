"""Runs `strop rollout` in a process of its own, on loopback.

with rollout_server(model, "--dtype", "float32") as server:
    strop.train(..., **server.options)
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil


def until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


class RolloutServer:
    def __init__(self, command, environment, log):
        self.command, self.environment, self.log = command, environment, log
        self.port, self.process = 0, None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def options(self):
        """What a run needs to use it."""
        return {"vllm_mode": "server", "vllm_server_port": self.port}

    def start(self, waits=True):
        """Again after `kill`, it listens on the same port."""
        with self.log.open("w") as output:
            self.process = subprocess.Popen(
                [*self.command, "--port", str(self.port)],
                stdout=output,
                stderr=output,
                env=self.environment,
            )
        found = self._until(lambda: re.search(r"at http://127.0.0.1:(\d+)\n", self.log.read_text()))
        self.port = int(found[1])
        if waits:
            self._until(self.is_ready)

    def is_ready(self):
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/health", trust_env=False).is_success
        return False

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def kill(self):
        """SIGKILL for the server's own process. All others must then end by themselves."""
        if not self.process or self.process.poll() is not None:
            return
        descendants = self.descendants()
        self.process.kill()
        self.process.wait()
        try:
            until(lambda: all(map(is_gone, descendants)), 60)
        finally:
            for process in descendants:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def _until(self, condition):
        found = until(lambda: self.process.poll() is not None or condition(), 600)
        assert self.process.poll() is None, self.log.read_text()
        return found


@contextmanager
def rollout_server(model, *flags, key="", waits=True, python=sys.executable, environment=None):
    command = [str(part) for part in (python, "-m", "strop", "rollout", "--model", model, *flags)]
    variables = os.environ | {"STROP_API_KEY": key} | (environment or {})
    with tempfile.TemporaryDirectory() as folder:
        server = RolloutServer(command, variables, Path(folder, "log"))
        try:
            server.start(waits)
            yield server
            assert "Traceback" not in server.log.read_text(), server.log.read_text()
        finally:
            server.kill()
