"""Imports a file of reward functions. One that was written for ms-swift runs without it."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging import getLogger
from pathlib import Path
from types import ModuleType
from typing import Any

from strop.errors import StropError, first_line

_SWIFT_MODULES = ("swift", "swift.plugin", "swift.plugin.orm", "swift.rewards", "swift.utils")


class _Reward:
    """Stands in for ms-swift's base class."""

    def __init__(self, args: Any = None, **_: Any) -> None:
        self.args = args


def import_rewards(path: Path) -> dict[str, Any]:
    """What the file defines, and what it registers in ms-swift's `orms`."""
    spec = importlib.util.spec_from_file_location(f"strop_reward_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise StropError(f"There is no Python file at {path}.")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import its neighbours
    try:
        with _swift_stand_in() as registered:
            spec.loader.exec_module(module)
    except Exception as error:
        raise StropError(
            f"Importing {path} raised {type(error).__name__}: {first_line(error)}"
        ) from error
    return vars(module) | {name: _SwiftReward(reward) for name, reward in registered.items()}


@contextmanager
def _swift_stand_in() -> Iterator[dict[str, Any]]:
    stand_in = ModuleType("swift")
    vars(stand_in).update(ORM=_Reward, AsyncORM=_Reward, orms={}, get_logger=getLogger)
    before = {name: sys.modules[name] for name in _SWIFT_MODULES if name in sys.modules}
    sys.modules.update(dict.fromkeys(_SWIFT_MODULES, stand_in))
    try:
        yield stand_in.orms
    finally:
        for name in _SWIFT_MODULES:
            del sys.modules[name]
        sys.modules.update(before)


class _SwiftReward:
    """There, a reward may be a class, and completions are always text."""

    def __init__(self, reward: Any) -> None:
        self._reward = reward

    def build(self) -> Callable[..., Any]:
        function: Any = self._reward() if inspect.isclass(self._reward) else self._reward

        def reward(completions: list[Any], **columns: Any) -> Any:
            texts = [c if isinstance(c, str) else c[-1]["content"] for c in completions]
            return function(texts, **columns)

        return reward


def as_function(found: Any) -> Any:
    """Only the rewards that are asked for are built."""
    return found.build() if isinstance(found, _SwiftReward) else found
