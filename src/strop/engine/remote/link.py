"""Requests to the server, and how long it has been silent."""

import json
import os
import socket
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx

from strop.errors import StropError, first_line
from strop.options import TrainOptions

Lines = Generator[dict[str, Any], None, None]


class LostError(Exception):
    """The server is out of reach, or no longer has what it was given. That may pass."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class Link:
    def __init__(self, options: TrainOptions) -> None:
        host = options.vllm_server_host.strip("[]")
        self.host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        shown = f"[{self.host}]" if ":" in self.host else self.host
        url = f"http://{shown}:{options.vllm_server_port}"
        self.name, self.timeout = f"The rollout server at {url}", options.vllm_server_timeout
        self.closed = threading.Event()
        self.heard = time.monotonic()
        self.own_address = ""  # at which the server sees this machine
        self._waiting, self._lock = 0, threading.Lock()
        self._sockets: set[socket.socket] = set()
        key = os.environ.get("STROP_API_KEY", "").strip()
        try:
            if "/" in host:
                raise httpx.InvalidURL(host)
            self._client = httpx.Client(
                base_url=url,
                headers={b"Authorization": f"Bearer {key}".encode()} if key else {},
                trust_env=False,  # a proxy would get the weights and the key
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            )
        except httpx.InvalidURL:
            raise StropError(f"vllm_server_host should be a name or address, not {host}.") from None

    @property
    def patience(self) -> float:
        """The seconds left for the server to give a sign of life."""
        return self.heard + self.timeout - time.monotonic()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Silence counts only while something is asked of the server."""
        with self._lock:
            self.heard = self.heard if self._waiting else time.monotonic()
            self._waiting += 1
        try:
            yield
        finally:
            with self._lock:
                self._waiting -= 1

    def call(self, path: str, body: dict[str, Any] | bytes, /, **query: Any) -> dict[str, Any]:
        return {key: v for line in self.lines(path, body, **query) for key, v in line.items()}

    def lines(self, path: str, body: dict[str, Any] | bytes, **query: Any) -> Lines:
        """The reply as it comes. A sign of life is an empty dict."""
        kind = "application/octet-stream" if isinstance(body, bytes) else "application/json"
        opened: list[socket.socket] = []

        def note_socket(event: str, details: dict[str, Any]) -> None:
            if event == "connection.connect_tcp.complete":
                opened.append(own := details["return_value"].get_extra_info("socket"))
                self.own_address = own.getsockname()[0]
                self._sockets.add(own)
                self._require_open()

        self._require_open()
        try:
            with self._client.stream(
                "POST",
                path,
                content=body if isinstance(body, bytes) else json.dumps(body),
                params=query,
                headers={"Content-Type": kind},
                timeout=max(self.patience, 0.05),
                extensions={"trace": note_socket},
            ) as response:
                try:
                    yield from self._read(response)
                finally:
                    _hang_up(opened)
        except httpx.TimeoutException:
            raise LostError("it does not answer") from None
        except httpx.TransportError as error:
            raise LostError(first_line(error)) from None
        finally:
            self._sockets.difference_update(opened)

    def close(self) -> None:
        self.closed.set()
        _hang_up(list(self._sockets))

    def _read(self, response: httpx.Response) -> Lines:
        try:
            if response.status_code != 200:
                raise self._failure(response.status_code, json.loads(response.read())["error"])
            for text in response.iter_lines():
                line = dict(json.loads(text or "{}"))
                if "error" in line:
                    raise self._failure(line["status"], line["error"])
                self.heard = time.monotonic()
                if line.get("done"):
                    return
                yield line
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            if response.status_code in (502, 503, 504):  # from a gateway before it
                raise LostError(f"it answers with the status {response.status_code}") from None
            raise self._stranger() from None
        raise LostError("its reply broke off")

    def _failure(self, status: int, error: dict[str, Any]) -> Exception:
        message, code = error["message"], error["code"]
        if status in (429, 503) or code in ("stale", "transport"):
            return LostError(message, code)
        if status == 404:
            return self._stranger()
        hint = " Set STROP_API_KEY to its token." if status == 401 else ""
        return StropError(f"{self.name} says: {message}{hint}")

    def _stranger(self) -> StropError:
        return StropError(f"{self.name} is not `strop rollout`. Check vllm_server_port.")

    def _require_open(self) -> None:
        if self.closed.is_set():
            raise StropError("The connection to the rollout server has been closed.")


def _hang_up(sockets: list[socket.socket]) -> None:
    """Unlike closing, this wakes a thread that reads, and works if a fork has the socket too."""
    for one in sockets:
        with suppress(OSError):
            one.shutdown(socket.SHUT_RDWR)
