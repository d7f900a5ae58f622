"""Finds reward functions by name, and names them again for `config.yaml`."""

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from strop.errors import StropError, first_line, suggestion
from strop.options import TrainOptions
from strop.rl.introspection import signature_of
from strop.rl.plugins import Registered, built, import_file
from strop.rl.rewards.answers import Accuracy, ExactMatch
from strop.rl.rewards.built_in import BuiltIn
from strop.rl.rewards.code_tests import CodeTests
from strop.rl.rewards.penalties import Length, Repetition, SoftOverlong
from strop.rl.rewards.shapes import Format, JsonSchema, Regex

RewardFunction = Callable[..., Any]
IN_PYTHON = "<python>"
BUILT_IN: dict[str, Callable[[TrainOptions], BuiltIn]] = {
    "accuracy": Accuracy,
    "exact_match": ExactMatch,
    "format": Format,
    "regex": Regex,
    "json_schema": JsonSchema,
    "length": Length,
    "soft_overlong": SoftOverlong,
    "repetition": Repetition,
    "code_tests": CodeTests,
}


def load_reward_functions(
    specs: list[str | RewardFunction], options: TrainOptions
) -> dict[str, RewardFunction]:
    """By a name for the metrics, which is made unique."""
    modules: dict[Path, dict[str, Any]] = {}
    functions: dict[str, RewardFunction] = {}
    for number, spec in enumerate(specs, start=1):
        name = _name(spec) if callable(spec) else spec.rpartition(":")[2]
        function = _load(spec, name, options, modules)
        while name in functions:
            name = f"{name}_{number}"
        functions[name] = function
    return functions


def find_callable(spec: str, modules: dict[Path, dict[str, Any]] | None = None) -> Any:
    """What `file.py:name` names. Calls that share `modules` import a file only once."""
    found = _find(spec, {} if modules is None else modules)
    return found.reward if isinstance(found, Registered) else found


def describe(spec: str | RewardFunction) -> str:
    """A spec that finds the same function from any folder, if it is at a file's top level."""
    if callable(spec):
        file = getattr(inspect.getmodule(spec), "__file__", None)
        # An object, a partial or a closure holds more than its name says.
        is_named = inspect.isfunction(spec) or inspect.isclass(spec)
        is_at_top = (
            is_named and spec.__qualname__.isidentifier() and not getattr(spec, "__closure__", None)
        )
        return f"{file if file and is_at_top else IN_PYTHON}:{_name(spec)}"
    if spec.startswith(IN_PYTHON):
        return spec
    file, _, name = spec.rpartition(":")
    return f"{Path(file).expanduser().resolve()}:{name}" if file else spec


def _name(function: RewardFunction) -> str:
    named = function.func if isinstance(function, partial) else function
    return getattr(named, "__name__", type(named).__name__)


def _load(
    spec: str | RewardFunction,
    name: str,
    options: TrainOptions,
    modules: dict[Path, dict[str, Any]],
) -> RewardFunction:
    if isinstance(spec, str) and ":" not in spec:
        if spec not in BUILT_IN:
            raise StropError(
                f"Unknown reward '{spec}'. Use {', '.join(BUILT_IN)} or file.py:function."
                + suggestion(spec, BUILT_IN)
            )
        return BUILT_IN[spec](options)
    found = spec if callable(spec) else _find(spec, modules)
    try:
        function = built(found, options)
        signature_of(function)
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise StropError(f"Setting up the reward {name} raised {cause}") from error
    return function


def _find(spec: str, modules: dict[Path, dict[str, Any]]) -> Any:
    file, _, name = spec.rpartition(":")
    if not file:
        raise StropError(f"'{spec}' should be written as file.py:name.")
    if file == IN_PYTHON:
        raise StropError(f"{name} was given in Python, and no file has it. Pass it again.")
    path = Path(file).expanduser().resolve()
    if path not in modules:
        modules[path] = import_file(path)
    found = modules[path].get(name)
    if not callable(found) and not isinstance(found, Registered):
        raise StropError(f"{file} has no function '{name}'.{suggestion(name, modules[path])}")
    return found
