"""Real limits, for a child process to put on itself."""

import ctypes
import os
import resource
from contextlib import suppress
from pathlib import Path

import psutil

_LIBC = ctypes.CDLL(None, use_errno=True)
_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _ALL_PRIVATE = 1, 32, 0x44000


def mount_disk(folder, size):
    """A file system that only this process sees. The result says whether that was permitted."""
    user, group = os.geteuid(), os.getegid()
    with suppress(OSError):
        _call(_LIBC.unshare, _NEW_MOUNTS | _NEW_USERS * bool(user))
        if user:
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
            Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        _call(_LIBC.mount, None, b"/", None, _ALL_PRIVATE, None)
        _call(_LIBC.mount, b"tmpfs", bytes(folder), b"tmpfs", 0, b"size=%d" % size)
        return True
    return False


def make_read_only(disk):
    _call(_LIBC.mount, None, bytes(disk), None, _REMOUNT | _READ_ONLY, None)


def fill(disk, room=0):
    """Leaves so many bytes free. Removing the returned file frees the rest again."""
    facts, filler = os.statvfs(disk), disk / "filler"
    with filler.open("ab") as file:
        file.write(bytes(max(facts.f_bavail * facts.f_frsize - room, 0)))
    return filler


def obey_permissions():
    """Without its capabilities, root is bound by a file's mode as any owner is."""
    header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    _call(_LIBC.capset, header, none)


def cap_memory(more):
    """An allocation fails once the process has grown by so many bytes."""
    limit = psutil.Process().memory_info().data + more
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def _call(function, *arguments):
    if function(*arguments):
        raise OSError(ctypes.get_errno(), function.__name__)
