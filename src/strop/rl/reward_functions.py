"""Finds reward functions by name, and names them again for `config.yaml`."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from strop.errors import StropError, suggestion
from strop.options import TrainOptions
from strop.rl.accuracy import accuracy
from strop.rl.plugins import as_function, import_rewards

RewardFunction = Callable[..., Any]
BUILT_IN: dict[str, RewardFunction] = {"accuracy": accuracy}


def load_reward_functions(
    specs: list[str | RewardFunction], options: TrainOptions
) -> dict[str, RewardFunction]:
    """By a name for the metrics, which is made unique."""
    modules: dict[Path, dict[str, Any]] = {}
    functions: dict[str, RewardFunction] = {}
    for number, spec in enumerate(specs, start=1):
        function = spec if callable(spec) else _find(spec, modules)
        name = _name(function) if callable(spec) else spec.rpartition(":")[2]
        if inspect.iscoroutinefunction(function):
            raise StropError(f"The reward {name} is async, which is not supported.")
        functions[f"{name}_{number}" if name in functions else name] = function
    return functions


def describe(spec: str | RewardFunction) -> str:
    """A spec that finds the same function from any folder, if it is at a file's top level."""
    if callable(spec):
        file = getattr(inspect.getmodule(spec), "__file__", "<python>")
        return f"{file}:{getattr(spec, '__qualname__', _name(spec))}"
    file, _, name = spec.rpartition(":")
    return f"{Path(file).expanduser().resolve()}:{name}" if file else spec


def _name(function: RewardFunction) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _find(spec: str, modules: dict[Path, dict[str, Any]]) -> RewardFunction:
    if spec in BUILT_IN:
        return BUILT_IN[spec]
    file, _, name = spec.rpartition(":")
    if not file:
        raise StropError(
            f"Unknown reward '{spec}'. Use {', '.join(BUILT_IN)} or file.py:function."
            + suggestion(spec, BUILT_IN)
        )
    path = Path(file).expanduser().resolve()
    if path not in modules:
        modules[path] = import_rewards(path)
    function = as_function(modules[path].get(name))
    if not callable(function):
        raise StropError(f"{file} has no function '{name}'.{suggestion(name, modules[path])}")
    return function


def find_callable(spec: str) -> Any:
    return _find(spec, {})
