"""Checks that run a user's patterns, which can backtrack for ever. Only a Worker imports this."""

import json
import re
from typing import Any

from jsonschema.validators import validator_for
from referencing import Registry


def has_match(pattern: str, text: str) -> bool:
    return bool(re.search(pattern, text, re.DOTALL))


def fits_schema(schema: dict[str, Any], text: str) -> bool:
    validator = validator_for(schema)(schema, registry=Registry())  # so that `$ref` fetches nothing
    try:
        return validator.is_valid(json.loads(text, parse_constant=_refuse))
    except (ValueError, RecursionError, OverflowError):
        return False


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")
