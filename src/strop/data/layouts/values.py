"""Reads single cells. None of them is changed in silence."""

import json
import math
from contextlib import suppress
from numbers import Real
from typing import Any

from strop.errors import StropError
from strop.limits import load_json

_TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def as_text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        if not isinstance(value, Real) or isinstance(value, bool) or value != value:
            raise StropError(f"{what} should be text, not {value!r:.60}.")
        return str(value)
    try:
        value.encode()
    except UnicodeEncodeError:
        raise StropError(f"{what} holds half of a character (a lone surrogate).") from None
    return value


def as_truth(value: Any, what: str) -> bool:
    if (truth := _TRUTH.get(str(value).strip().lower())) is None:
        raise StropError(f"{what} should be true or false, not {value!r:.60}.")
    return truth


def as_number(value: Any, what: str) -> float:
    with suppress(TypeError, ValueError):
        if math.isfinite(number := float(value)):
            return number
    raise StropError(f"{what} should be a number, not {value!r:.60}.")


def as_json(value: Any, what: str) -> Any:
    """Structure may be written as JSON text, and in CSV it has to be."""
    if not isinstance(value, str):
        return value
    try:
        return load_json(value, strict=False)
    except ValueError as error:
        raise StropError(f"{what} is not valid JSON ({error}): {value!r:.60}.") from None


def json_text(value: Any, what: str) -> str:
    try:
        return as_text(json.dumps(value, ensure_ascii=False, allow_nan=False), what)
    except StropError:
        raise
    except (TypeError, ValueError) as error:
        raise StropError(f"{what} can't be written as JSON: {error}.") from None


def without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        return {k: without_nulls(v, keep) for k, v in value.items() if v is not None or k in keep}
    return [without_nulls(item, keep) for item in value] if isinstance(value, list) else value
