import errno
from pathlib import Path

_MISSING = errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG


def exists(path: Path) -> bool:
    """For a path that a user named. `Path.exists` calls a forbidden or unreadable one missing."""
    try:
        path.stat()
    except OSError as error:
        if error.errno not in _MISSING:
            raise
        return False
    except ValueError:  # a null character
        return False
    return True
