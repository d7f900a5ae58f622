"""Looks names up in the table."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from strop.options.foreign.table import COMBINED, LACKING, NO_EFFECT, RENAMED, SWITCHES
from strop.options.schema import TrainOptions

NATIVE = TrainOptions.model_fields


def has_no_effect(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in NO_EFFECT.split())


def foreign_keys() -> Iterator[str]:
    yield from (*RENAMED, *SWITCHES, *COMBINED.split(), *LACKING)
    yield from (name for name in NO_EFFECT.split() if "*" not in name)


def is_known(key: str) -> bool:
    return key in NATIVE or key in foreign_keys() or has_no_effect(key)
