"""Checks of paths that a user named. `Path`'s own call a forbidden or unreadable one missing."""

import errno
import stat
from pathlib import Path

_MISSING = errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG


def exists(path: Path) -> bool:
    return bool(_mode(path))


def is_file(path: Path) -> bool:
    return stat.S_ISREG(_mode(path))


def is_dir(path: Path) -> bool:
    return stat.S_ISDIR(_mode(path))


def _mode(path: Path) -> int:
    """0 if nothing is there."""
    try:
        return path.stat().st_mode
    except OSError as error:
        if error.errno not in _MISSING:
            raise
        return 0
    except ValueError:  # a null character
        return 0
