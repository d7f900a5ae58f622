"""The process that an outside engine runs in, and the calls to it. See `strop.drivers`."""

import importlib.util
import itertools
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from strop.errors import StropError, install_hint
from strop.options.engines import TITLES
from strop.ranks.variables import LAUNCHER, RANKS_ON_LOOPBACK

Reply = dict[str, Any]  # with a `part`, or at the end a `result` or an `error`
Listener = Callable[[Reply], None]

LOG_VARIABLE, PYTHON_VARIABLE = "STROP_ENGINE_LOG", "STROP_ENGINE_PYTHON"
PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "RAY_USAGE_STATS_ENABLED": "0"}
LOOPBACK = {
    **dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP"), "127.0.0.1"),
    **RANKS_ON_LOOPBACK,
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # a Ray that the engine starts is this machine only
}


class Host:
    def __init__(self, backend: str, variables: dict[str, str]) -> None:
        """The engine starts to be imported. `variables` replace the environment's."""
        self._python = os.environ.get(PYTHON_VARIABLE)
        if self._python and not shutil.which(self._python):
            raise StropError(f"{PYTHON_VARIABLE} is {self._python}, which is no program.")
        if not self._python and not importlib.util.find_spec(backend):
            raise StropError(
                f"infer_backend {backend} needs its library. Set {PYTHON_VARIABLE} to the Python "
                f"of an environment that has it, or install it here. {install_hint(backend)}"
            )
        self.backend, self.title = backend, TITLES[backend]
        self.folder = Path(tempfile.mkdtemp(prefix=f"strop-{backend}-"))  # for files that it loads
        self._log = Path(os.environ.get(LOG_VARIABLE) or self.folder / "log")
        inherited = {name: v for name, v in os.environ.items() if not LAUNCHER.fullmatch(name)}
        self._variables = PRIVATE | inherited | variables | {"PYTHONPATH": self._search_path()}
        self._numbers, self._is_used = itertools.count(), False
        self._remove = weakref.finalize(self, _remove, os.getpid(), self.folder)
        self._spawn()

    def start(self, **arguments: Any) -> int:
        """Replaces any engine that runs. Returns the most tokens in a sequence."""
        if self._is_used:
            self._stop()
            self._spawn()
        self._is_used = True
        try:
            return self.call("start", **arguments)
        except StropError as error:
            cause = str(error).removeprefix(f"{self.title}: ")
            if re.search("root cause|initialization failed", cause):  # in one of its workers
                cause = self._logged_cause()
            raise StropError(f"{self.title} could not start: {cause}") from None

    def call(self, name: str, **arguments: Any) -> Any:
        return self.call_each(name, [arguments])[0]

    def call_each(self, name: str, calls: list[dict[str, Any]]) -> list[Any]:
        """They run side by side."""
        replies: dict[int, Reply] = {}
        numbers = self.send(name, [(one, lambda r: replies.update({r["id"]: r})) for one in calls])
        while len(replies) < len(numbers):
            self.listen(1)
        for reply in replies.values():
            if "error" in reply:
                raise StropError(self.complaint(reply))
        return [replies[number]["result"] for number in numbers]

    def send(self, name: str, calls: list[tuple[dict[str, Any], Listener]]) -> list[int]:
        """Listeners are called by `listen`."""
        self.require_running()
        numbered = {next(self._numbers): call for call in calls}
        self._listeners |= {number: listener for number, (_, listener) in numbered.items()}
        self._write({"id": n, "name": name, "arguments": a} for n, (a, _) in numbered.items())
        return list(numbered)

    def cancel(self, numbers: Iterable[int]) -> None:
        self._write({"id": n, "name": "cancel"} for n in numbers if self._listeners.pop(n, None))

    def listen(self, seconds: float) -> None:
        """Waits this long for a reply, and then hands out all that have come."""
        with suppress(Empty):
            for _ in range(1 + self._replies.qsize()):
                reply, seconds = self._replies.get(timeout=seconds), 0
                if listener := self._listeners.get(reply["id"]):
                    if "part" not in reply:
                        del self._listeners[reply["id"]]
                    listener(reply)
            return
        self.require_running()

    def require_running(self) -> None:
        if not self._remove.alive:
            raise StropError("The engine has been closed.")
        if not self._reader.is_alive() and self._replies.empty():
            raise StropError(f"{self.title}: its process has ended. {self._logged_cause()}")

    def complaint(self, reply: Reply) -> str:
        return f"{self.title}: {' '.join(reply['error'].split()):.600}"

    def close(self) -> None:
        self._stop()
        self._remove()

    def _search_path(self) -> str:
        """Another environment gets Strop's package, and none of those beside it."""
        if not self._python:
            return os.pathsep.join(path or "." for path in sys.path)
        (self.folder / "code").mkdir()
        (self.folder / "code/strop").symlink_to(Path(__file__).parents[1])
        return str(self.folder / "code")

    def _spawn(self) -> None:
        python, (self._line, theirs) = (self._python or sys.executable, "-Pm"), socket.socketpair()
        keeper = *python, "strop.drivers.keeper", str(os.getpid()), str(self.folder)
        try:
            log = self._log.open("ab")
        except OSError as error:
            raise StropError(
                f"{LOG_VARIABLE}: can't write {self._log}: {error.strerror}."
            ) from None
        with theirs, log:
            self._log_start = log.tell()
            process = subprocess.Popen(
                [*keeper, *python, "strop.drivers.serving", self.backend],
                stdin=theirs.fileno(),
                stdout=log,
                stderr=log,
                env=self._variables,
                start_new_session=True,  # Ctrl-C is for Strop, which may want to finish its step
            )
        self._stop = weakref.finalize(self, _stop, os.getpid(), process, self._line)
        self._listeners: dict[int, Listener] = {}
        self._replies = SimpleQueue[Reply]()
        self._reader = threading.Thread(target=_read, args=(self._line, self._replies), daemon=True)
        self._reader.start()

    def _write(self, messages: Iterable[dict[str, Any]]) -> None:
        with suppress(OSError):  # `listen` says why it has ended
            self._line.sendall("".join(f"{json.dumps(one)}\n" for one in messages).encode())

    def _logged_cause(self) -> str:
        with self._log.open("rb") as file:
            file.seek(max(self._log_start, self._log.stat().st_size - 2**17))
            errors = re.findall(
                r"\b\w*(?:Error|Exception): .+", file.read().decode(errors="replace")
            )
        causes = [one for one in errors if not re.search("root cause|initialization failed", one)]
        cause = f"{causes[-1]:.600} " if causes else ""
        return f"{cause}(To keep its log, set {LOG_VARIABLE} to a file.)"


def _read(line: socket.socket, replies: SimpleQueue[Reply]) -> None:
    with suppress(OSError, ValueError), line.makefile("rb") as file:
        for text in file:
            replies.put(json.loads(text))


def _stop(owner: int, keeper: subprocess.Popen[bytes], line: socket.socket) -> None:
    if os.getpid() == owner:  # and not a fork of it
        with suppress(OSError), line:
            line.shutdown(socket.SHUT_RDWR)
        keeper.terminate()
        keeper.wait()


def _remove(owner: int, folder: Path) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
