import inspect
import sys
from collections.abc import Callable
from typing import Any


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Of a user's code, whose annotations may name what only type checkers import."""
    if sys.version_info < (3, 14):  # under `make gpu`
        return inspect.signature(function)
    from annotationlib import Format

    return inspect.signature(function, annotation_format=Format.FORWARDREF)
