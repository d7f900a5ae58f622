from pathlib import Path


def exists(path: Path) -> bool:
    """For a path that a user named. `Path.exists` would call a forbidden one missing."""
    try:
        path.stat()
    except PermissionError:
        raise
    except (OSError, ValueError):
        return False
    return True
