"""Tells a recorded process from a later one that has its number."""

import socket
from collections.abc import Mapping
from typing import Any

import psutil


def identity_of(pid: int) -> dict[str, Any]:
    since_boot = psutil.Process(pid).create_time() - psutil.boot_time()
    return {"host": socket.gethostname(), "pid": pid, "since_boot": since_boot}


def is_here(record: Mapping[str, Any]) -> bool:
    return bool(record.get("host") == socket.gethostname())


def is_alive(record: Mapping[str, Any]) -> bool:
    """On this machine. `record` has an identity, and as `started` a time at which it ran."""
    try:
        process = psutil.Process(record["pid"])
        # When the clock is set, Linux moves the time at which a process seems to have started.
        moved = identity_of(process.pid)["since_boot"] - record["since_boot"]
        is_same = process.create_time() <= record["started"] + 1 or abs(moved) < 0.005
        return is_here(record) and is_same and process.status() != "zombie"
    except (OSError, KeyError, TypeError, ValueError, psutil.Error):
        return False
