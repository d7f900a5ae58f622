"""Finds a file that was cut off, as by a copy or download that did not finish."""

import json
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open

from strop.errors import first_line


def damage_in(paths: Iterable[Path]) -> str | None:
    """Of the first that does not open. Of tensors, only the header and the size are checked."""
    for path in paths:
        try:
            if path.suffix == ".safetensors":
                with safe_open(path, "numpy"):
                    pass
            elif path.suffix == ".json":
                json.loads(path.read_bytes())
        except (FileNotFoundError, ValueError, RecursionError, SafetensorError) as error:
            return f"{path.name} is cut off, or not what its name says ({first_line(error):.200})"
    return None
