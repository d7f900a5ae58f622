"""Values under Strop's names, each with the key that the user wrote and where."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from strop.errors import StropError

_WORDS = {"true": True, "yes": True, "false": False, "no": False, "none": None, "null": None}


class Level(IntEnum):
    """A higher one overrides a lower one."""

    DEFAULT = 0
    CONFIG = 1
    FLAG = 2


@dataclass(frozen=True)
class Setting:
    value: Any
    key: str
    level: Level

    def giving(self, value: Any) -> "Setting":
        return Setting(value, self.key, self.level)


class Settings(dict[str, Setting]):
    def put(self, name: str, new: Setting) -> None:
        """None takes back a lower level's value, and yields to a value at its own level."""
        old = self.get(name)
        if old is None or old.level < new.level or (old.level == new.level and old.value is None):
            self[name] = new
        elif old.level == new.level and new.value is not None and _differ(old.value, new.value):
            raise StropError(
                f"{old.key} and {new.key} contradict each other: they set {name} to "
                f"{old.value!r:.80} and to {new.value!r:.80}. Give one of them."
            )

    def value(self, name: str, default: Any = None) -> Any:
        return self[name].value if name in self else default


def plain(value: Any) -> Any:
    """A value in a form that can be compared, whether it came as a flag, YAML or a keyword."""
    if isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    if not isinstance(value, str):
        return value
    try:
        return float(value)
    except ValueError:
        word = value.strip().lower()
        return _WORDS.get(word, word)


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def truth(setting: Setting) -> bool:
    if plain(setting.value) not in (True, False):
        raise StropError(f"{setting.key} should be true or false, not {setting.value!r:.80}.")
    return bool(plain(setting.value))


def count(setting: Setting) -> int:
    number = plain(setting.value)
    if type(number) not in (int, float) or not (number >= 1 and number % 1 == 0):
        raise StropError(
            f"{setting.key} should be a whole number above 0, not {setting.value!r:.80}."
        )
    return int(number)


def _differ(first: Any, second: Any) -> bool:
    if isinstance(first, str) and isinstance(second, str) and isinstance(plain(first), str):
        return first != second  # the case of a path matters
    return plain(first) != plain(second)
