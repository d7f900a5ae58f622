"""Imports a user's file. One that was written for ms-swift runs without it."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from logging import getLogger
from pathlib import Path
from types import ModuleType
from typing import Any

from strop.errors import StropError, first_line
from strop.paths import is_file
from strop.rl.introspection import signature_of

_SWIFT_MODULES = ("swift", "swift.plugin", "swift.plugin.orm", "swift.rewards", "swift.utils")
_importing: list[Path] = []


class ORM:
    """Stands in for ms-swift's base class."""

    def __init__(self, args: Any = None, **_: Any) -> None:
        self.args = args


@dataclass
class Registered:
    """An entry of ms-swift's `orms`. Only the rewards that are asked for are built."""

    reward: Any


class _SwiftFunction(partial[Any]):
    """Marks a plain function as one that takes ms-swift's arguments."""


def built(found: Any, options: Any) -> Callable[..., Any]:
    """A class gives an instance. As in ms-swift, it gets the options if it takes `args`."""
    reward: Any = found.reward if isinstance(found, Registered) else found
    if isinstance(reward, type):
        takes_args = "args" in signature_of(reward).parameters
        reward = reward(args=options) if takes_args else reward()
    if isinstance(found, Registered) and not is_for_swift(reward):
        # Through its method, an async object is still seen to be async.
        is_async = inspect.iscoroutinefunction(type(reward).__call__)
        return _SwiftFunction(reward.__call__ if is_async else reward)
    return reward


def is_for_swift(reward: Any) -> bool:
    """By name, since the base class may also be ms-swift's own."""
    bases = {base.__name__ for base in type(reward).__mro__}
    return isinstance(reward, _SwiftFunction) or bool(bases & {"ORM", "AsyncORM"})


def import_file(path: Path) -> dict[str, Any]:
    """What the file defines, and what it registers in ms-swift's `orms`."""
    spec = importlib.util.spec_from_file_location(f"strop_reward_{path.stem}", path)
    if not is_file(path) or spec is None or spec.loader is None:
        raise StropError(f"There is no Python file at {path}.")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import its neighbours
    _importing.append(path)
    try:
        with _swift_stand_in() as registered:
            spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:  # a script may parse the command line, and exit
        raise StropError(
            f"Importing {path} raised {type(error).__name__}: {first_line(error)}"
        ) from error
    finally:
        _importing.pop()
    return vars(module) | {name: Registered(reward) for name, reward in registered.items()}


def check_not_importing() -> None:
    if _importing:
        raise StropError(
            'it starts a run of its own. Put that under `if __name__ == "__main__":`, '
            "or run the file itself, with resume=True to go on."
        )


@contextmanager
def _swift_stand_in() -> Iterator[dict[str, Any]]:
    stand_in = ModuleType("swift")
    vars(stand_in).update(ORM=ORM, AsyncORM=ORM, orms={}, get_logger=getLogger)
    before = {name: sys.modules[name] for name in _SWIFT_MODULES if name in sys.modules}
    sys.modules.update(dict.fromkeys(_SWIFT_MODULES, stand_in))
    try:
        yield stand_in.orms
    finally:
        for name in _SWIFT_MODULES:
            del sys.modules[name]
        sys.modules.update(before)
