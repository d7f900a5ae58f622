"""Looks names up in the table."""

from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase

from strop.options.foreign.table import COMBINED, LACKING, NO_EFFECT, RENAMED, SWITCHES
from strop.options.schema import TrainOptions

NATIVE = TrainOptions.model_fields


def beside[Value](table: Mapping[str, dict[str, Value]], own: Collection[str]) -> dict[str, Value]:
    """The entries for a command that has the options `own`."""
    return {key: v for option in table if option in own for key, v in table[option].items()}


def has_no_effect(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in NO_EFFECT.split())


def foreign_keys() -> Iterator[str]:
    yield from (*RENAMED, *SWITCHES, *COMBINED.split(), *LACKING)
    yield from (name for name in NO_EFFECT.split() if "*" not in name)


def is_known(key: str) -> bool:
    return key in NATIVE or key in foreign_keys() or has_no_effect(key)
