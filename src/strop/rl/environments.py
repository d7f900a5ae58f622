"""What answers the model's turns: an environment, or plain functions as tools."""

import asyncio
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from strop.data.conversation import Conversation, Message, Tool
from strop.data.layouts import read_messages
from strop.errors import StropError, first_line
from strop.options import TrainOptions
from strop.rl.reward_functions import find_callable
from strop.rl.rewards.signatures import taken_by


class Step(NamedTuple):
    reply: str | list[Message] | None = None  # text is a user's message; None ends the episode
    reward: float | None = None


class Environment(Protocol):
    """One is made for each episode, with those of the row's columns that it takes."""

    def step(self, message: Message) -> Step | tuple[Any, Any] | str | None: ...


class World:
    """A run's tools and environment. Calls go to the tools, and other turns to the environment."""

    def __init__(self, options: TrainOptions) -> None:
        modules: dict[Path, dict[str, Any]] = {}  # so that one file's tools share its state

        def load(spec: str | Callable[..., Any]) -> Callable[..., Any]:
            return spec if callable(spec) else find_callable(spec, modules)

        functions = [load(spec) for spec in options.tools]
        if not all(map(inspect.isroutine, functions)):
            raise StropError(
                "A tool should be a function or a method, which has a name and a docstring."
            )
        self.tools = {function.__name__: function for function in functions}
        if len(self.tools) < len(functions):
            raise StropError("Two of the tools have one name.")
        self.factory = load(options.environment) if options.environment else None

    def __bool__(self) -> bool:
        return bool(self.tools or self.factory)

    def schemas(self) -> list[Tool] | None:
        return [_schema(name, function) for name, function in self.tools.items()] or None

    def new_environment(self, conversation: Conversation) -> Environment | None:
        if not self.factory:
            return None
        offered = conversation.cells | {"solution": conversation.solution}
        return self.factory(**taken_by(self.factory, offered))

    def run_call(self, call: dict[str, Any]) -> Message:
        """A tool's failure is the model's to read, as it would be in use."""
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        try:
            if name not in self.tools:
                raise LookupError(f"there is no tool '{name}'")
            result = _awaited(self.tools[name](**arguments))
            text = (
                result
                if isinstance(result, str)
                else json.dumps(result, default=str, ensure_ascii=False)
            )
        except Exception as error:
            text = f"Error: {first_line(error)}"
        return {"role": "tool", "name": name, "content": text.encode(errors="replace").decode()}


def take_step(environment: Environment, message: Message) -> tuple[list[Message], float | None]:
    step = _awaited(environment.step(message))
    reply, reward = step if isinstance(step, tuple) else (step, None)
    reply = [{"role": "user", "content": reply}] if isinstance(reply, str) else reply
    return read_messages(reply) if reply else [], None if reward is None else float(reward)


def _awaited(result: Any) -> Any:
    return asyncio.run(result) if inspect.iscoroutine(result) else result


def _schema(name: str, function: Callable[..., Any]) -> Tool:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:
        raise StropError(
            f"The tool {name} needs type hints, and a docstring with `Args:`. {first_line(error)}"
        ) from None
