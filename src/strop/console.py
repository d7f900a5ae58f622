"""Messages for the person at the terminal. They go to stderr, so that stdout can be piped."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_is_muted = False
_logs: list[Path] = []


def printable(text: str) -> str:
    """Spells out control characters, so that data and answers can't drive the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def excerpt(text: Any, head: int, tail: int) -> str:
    """On one line, with so many characters from each end. Of messages, it shows the last."""
    line = " ".join(str(text[-1]["content"] if isinstance(text, list) else text).split())
    short = f"{line[:head]} ... {line[-tail:]}"
    return line if len(line) <= head + len(" ... ") + tail else short


def say(message: str) -> None:
    if not _is_muted:
        with suppress(OSError):  # a job outlives the reader of its messages
            print(printable(message), file=sys.stderr, flush=True)
        for path in _logs:
            # A full disk is reported by whatever needs it.
            with suppress(OSError), path.open("a", encoding="utf-8", errors="replace") as file:
                print(printable(message), file=file)


@contextmanager
def copied_to(path: Path) -> Iterator[None]:
    _logs.append(path)
    try:
        yield
    finally:
        _logs.remove(path)


@contextmanager
def muted(is_muted: bool) -> Iterator[None]:
    """For ranks that would only repeat what the first one says."""
    global _is_muted
    _is_muted = is_muted
    try:
        yield
    finally:
        _is_muted = False


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Rewards and tools may print, and so may the programs that they start."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
