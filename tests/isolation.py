"""A network of its own, with only `lo`, for programs that listen on all interfaces."""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from functools import cache

_SET_FLAGS, _UP = 0x8914, 1  # SIOCSIFFLAGS, IFF_UP


def isolated(command):
    """The command, in a new network namespace if those are permitted. It keeps its process id."""
    return [*unshare("--net"), *map(str, command)]


def beside(pid, command):
    """The command, in the namespace of a process that `isolated` started."""
    if not (made := unshare("--net")):
        return list(map(str, command))
    user = ["--user", "--preserve-credentials"] * ("--map-root-user" in made)
    return ["nsenter", f"--target={pid}", *user, "--net", *map(str, command)]


@cache
def unshare(kind):
    """What goes before a command to give it this namespace. Nothing, where that is refused."""
    user = ["--map-root-user"] * (os.geteuid() != 0)
    prefix = ["unshare", *user, kind, *[sys.executable, __file__] * (kind == "--net")]
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return []
    return prefix


if __name__ == "__main__":
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    # The resolver is out of reach, so it need not be asked for the names of addresses.
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | {"RES_OPTIONS": "attempts:0"})
