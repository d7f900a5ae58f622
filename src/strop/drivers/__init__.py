"""What runs in an outside engine's own process. Nothing here imports the rest of Strop's layers.

That process keeps the engine's variables, signals, output and CUDA context apart from Strop's.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable
from typing import Any, NamedTuple, TypedDict

from strop.errors import StropError, suggestion


class Ask(TypedDict):
    """One completion."""

    prompt_ids: list[int]
    stop_ids: list[int]
    options: dict[str, Any]  # SamplingOptions, with a seed. A schema is given as a grammar too.
    counts_kept: bool


class Draw(NamedTuple):
    token: int
    logprob: float | None = None  # None if the engine does not tell
    kept: int | None = None
    likeliest: Iterable[tuple[int, float]] = ()


class Driver(ABC):
    """Strop may call any of its public coroutines, with keywords and results that are JSON."""

    longest: int  # tokens in a prompt and its completion

    def __init__(self) -> None:
        """Call it after importing the engine, which may choose another kind of loop."""
        self.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self.loop)

    @abstractmethod
    def generate(self, ask: Ask) -> AsyncIterator[list[Draw]]:
        """Cancelling it ends the request in the engine."""

    async def watch(self) -> None:
        """Runs beside the calls, and raises if the engine fails."""
        await asyncio.Future()

    @abstractmethod
    def close(self) -> None: ...


def check_names(arguments: Iterable[str], known: Iterable[str]) -> None:
    known = set(known)
    for name in arguments:
        if name not in known:
            raise StropError(f"it has no argument '{name}'.{suggestion(name, known)}")
