"""A script that runs one completion's tests, each case in a child, and leaves no process behind.

It imports only the standard library, so that it starts quickly.
"""

import ctypes
import json
import math
import os
import random
import resource
import select
import signal
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

PR_SET_CHILD_SUBREAPER = 36
LARGEST_FILE = 64 * 2**20


def main() -> None:
    job = json.loads(sys.stdin.readline())
    if sys.platform == "linux":  # orphans then become our children, even from a new session
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    passed = all(_passes(job, case) for case in job["cases"])
    print("passed" if passed else "failed")


def _passes(job: dict[str, Any], case: dict[str, str]) -> bool:
    with (
        tempfile.TemporaryDirectory(prefix="strop-code-", ignore_cleanup_errors=True) as folder,
        tempfile.TemporaryFile() as given,
        tempfile.TemporaryFile() as printed,
    ):
        given.write(case.get("input", "").encode())
        given.seek(0)
        verdict, report = os.pipe()
        if not (child := os.fork()):
            try:
                _confine(job, folder, given.fileno(), printed.fileno())
                _run(job["code"], case.get("tests"))
                os.write(report, b"1")  # an exit status would let `exit(0)` pass
            finally:
                os._exit(0)
        os.close(report)
        ready = select.select([verdict, sys.stdin], [], [], job["seconds"])[0]
        finished = verdict in ready and os.read(verdict, 1) == b"1"
        os.close(verdict)
        _end_descendants(child)
        if not finished or "output" not in case:
            return finished
        printed.seek(0)
        return _lines(printed.read().decode(errors="replace")) == _lines(case["output"])


def _confine(job: dict[str, Any], folder: str, given: int, printed: int) -> None:
    os.setpgid(0, 0)
    os.chdir(folder)
    os.dup2(given, 0)
    os.dup2(printed, 1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    sys.stdin, sys.stdout = os.fdopen(0, closefd=False), os.fdopen(1, "w", closefd=False)
    limits = {
        resource.RLIMIT_AS: job["memory"],
        resource.RLIMIT_FSIZE: LARGEST_FILE,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        with suppress(ValueError):  # a lower limit holds already, or the system has none
            resource.setrlimit(kind, (limit, limit))
    signal.alarm(math.ceil(job["seconds"]) + 1)  # in case that the runner is killed
    random.seed(0)


def _run(code: str, tests: str | None) -> None:
    sys.modules["solution"] = module = ModuleType("solution")
    if tests is not None:
        exec(code, vars(module))  # as a module, so that a demonstration under __main__ is skipped
        module.__name__ = "__main__"
        exec(tests, vars(module))
        return
    module.__name__, sys.modules["__main__"] = "__main__", module
    try:
        exec(code, vars(module))
    except SystemExit as end:  # a program may exit early: what it printed decides
        if end.code:
            raise
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and not thread.daemon:
            thread.join()
    if not sys.stdout.closed:
        sys.stdout.flush()


def _end_descendants(child: int) -> None:
    for kill in os.killpg, os.kill:
        with suppress(OSError):
            kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    with suppress(ChildProcessError):  # raised once no child is left
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                _kill_children()


def _kill_children() -> None:
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                os.kill(int(stat.parent.name), signal.SIGKILL)


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]


if __name__ == "__main__":
    main()
