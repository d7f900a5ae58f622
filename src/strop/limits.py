"""The most that Strop reads of a user's file at once. docs/limits.md lists them."""

import json
from collections.abc import Callable, Sized
from itertools import accumulate
from pathlib import Path
from typing import Any

MOST_ROW_CHARACTERS = 2**24  # about four million tokens
MOST_CONFIG_BYTES = 2**22
MOST_LEVELS = 100
SLICE, CHARACTERS_A_TOKEN = 2**16, 8  # prose has about four
TOO_DEEP = f"too deeply nested: the limit is {MOST_LEVELS} levels"


def read_small(path: Path) -> bytes:
    """For a file of settings. It may be a pipe, whose size only reading tells."""
    with path.open("rb") as file:
        content = file.read(MOST_CONFIG_BYTES + 1)
    if len(content) > MOST_CONFIG_BYTES:
        raise ValueError(f"it is over the limit of {MOST_CONFIG_BYTES:,} bytes for settings")
    return content


def is_too_deep(value: Any, text: str | None = None) -> bool:
    """The `text` that it was read from mostly has too few brackets, which saves the walk."""
    if text is not None and text.count("[") + text.count("{") <= MOST_LEVELS:
        return False
    level = [value]
    for _ in range(MOST_LEVELS + 1):
        inner = [
            v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list)
        ]
        if not inner:
            return False
        level = [item for items in inner for item in items]
    return True


def load_json(text: str | bytes, **settings: Any) -> Any:
    """`json.loads`, for which deep nesting is a ValueError like any other."""
    try:
        value = json.loads(text, **settings)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    if is_too_deep(value, text if isinstance(text, str) else None):
        raise ValueError(TOO_DEEP)
    return value


def is_far_too_long(text: str, longest: int, tokenize: Callable[[str], Sized]) -> bool:
    """Over twice `longest`. It counts in slices, as tokenizing megabytes takes a gigabyte."""
    if len(text) <= max(SLICE, CHARACTERS_A_TOKEN * longest):
        return False
    counts = (len(tokenize(text[at : at + SLICE])) for at in range(0, len(text), SLICE))
    return any(total > 2 * longest for total in accumulate(counts))  # cuts add a few tokens
