"""Calls one reward on a generation, and narrows a hang or an error down to its completions."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import Any

from strop.errors import StropError, first_line
from strop.rl.introspection import signature_of
from strop.rl.rewards.built_in import BuiltIn
from strop.rl.rewards.deadline import Call, Overdue, outcome_within
from strop.rl.rewards.event_loop import outcomes_within
from strop.rl.rewards.signatures import Log, Pair, Signature


@dataclass
class Part:
    """The completions that one call scores. Once it is done, `outcome` says how it went."""

    groups: list[list[int]]  # their places in the generation
    log: Log = field(default_factory=Log)
    outcome: Any = None

    @property
    def places(self) -> list[int]:
        return [place for group in self.groups for place in group]

    def smaller(self) -> list["Part"]:
        """Groups stay whole at first, since a reward may compare their completions."""
        return [Part([group]) for group in self.groups] if self.groups[1:] else self.singles()

    def singles(self) -> list["Part"]:
        return [Part([[place]]) for place in self.places]


class Caller:
    def __init__(
        self, name: str, function: Callable[..., Any], signature: Signature, seconds: float
    ) -> None:
        self.name, self.function, self.signature, self.seconds = name, function, signature, seconds
        self.takes_one = signature.is_verl or isinstance(function, BuiltIn)
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))

    def check_parameters(self, pair: Pair) -> None:
        try:
            signature_of(self.function).bind(**self.signature.keywords([pair], Log()))
        except TypeError as error:
            offered = ", ".join(self.signature.offered([pair], Log()))
            raise StropError(
                f"The reward {self.name} can't be called: {error}. It can take: {offered}."
            ) from None

    def first_parts(self, groups: list[list[int]]) -> list[Part]:
        return Part(groups).singles() if self.takes_one else [Part(groups)]

    def call(self, part: Part, pairs: list[Pair]) -> Call:
        own = [pairs[place] for place in part.places]
        return partial(self.function, **self.signature.keywords(own, part.log))

    def run(self, parts: list[Part], pairs: list[Pair]) -> Iterator[Part]:
        outcomes: Iterable[Any]
        if isinstance(self.function, BuiltIn):
            outcomes = self.function.outcomes([pairs[part.places[0]] for part in parts])
        elif self.is_async:
            outcomes = outcomes_within(self.seconds, [self.call(part, pairs) for part in parts])
        else:
            outcomes = (self._outcome(self.call(part, pairs)) for part in parts)
        for part, outcome in zip(parts, outcomes, strict=True):
            part.outcome = outcome
            yield part

    def narrowed(self, done: Iterable[Part], pairs: list[Pair]) -> Iterator[Part]:
        """Parts that have returned, and single completions that hang."""
        for part in done:
            if isinstance(part.outcome, Overdue) and len(part.places) > 1:
                yield from self.narrowed(self.run(part.smaller(), pairs), pairs)
            else:
                yield part

    def values(self, part: Part, pairs: list[Pair]) -> list[float | None]:
        """The rewards of a part that did not hang."""
        returned, places = part.outcome, part.places
        if isinstance(returned, BaseException):
            cause = first_line(returned)
            if not isinstance(returned, StropError):
                cause = f"{type(returned).__name__}: {cause}"
            where = self._culprit(part, pairs)
            raise StropError(f"The reward {self.name} failed{where} with {cause}") from returned
        if self.takes_one:
            returned = [_score(returned, part.log)]
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(values, list | tuple) or len(values) != len(places):
            raise StropError(
                f"The reward {self.name} should return a list of {len(places)} numbers, one for "
                f"each completion, not {returned!r:.80}."
            )
        return [self._number(v, pairs[place]) for v, place in zip(values, places, strict=True)]

    def _outcome(self, call: Call) -> Any:
        outcome = outcome_within(self.seconds, call)
        if inspect.isawaitable(outcome):  # a plain function around an async one
            return outcomes_within(self.seconds, [lambda: outcome])[0]
        return outcome

    def _culprit(self, part: Part, pairs: list[Pair]) -> str:
        """Names the first completion that raises the same error alone."""
        for single in self.run(part.singles(), pairs) if part.places[1:] else [part]:
            if type(single.outcome) is type(part.outcome):
                return f" on {described(pairs[single.places[0]])}"
            if isinstance(single.outcome, Overdue):
                break
        return f" on the batch that starts with {pairs[part.places[0]][0].place}"

    def _number(self, value: Any, pair: Pair) -> float | None:
        if value is None:
            return None
        try:
            if not math.isinf(value):
                return None if math.isnan(value) else float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):  # the last is torch's
            pass
        raise StropError(
            f"The reward {self.name} returned {value!r:.60} for {pair[0].place}, "
            "not a finite number."
        )


def described(pair: Pair) -> str:
    return f"{pair[0].place} (completion {pair[1].text!r:.80})"


def _score(returned: Any, log: Log) -> Any:
    """verl's functions may return further values beside the score."""
    if not isinstance(returned, dict) or "score" not in returned:
        return returned
    for name, value in returned.items():
        if name != "score":
            log.columns[name].append(value.tolist() if hasattr(value, "tolist") else value)
            if isinstance(value, Real) and math.isfinite(value):
                log.metrics[name].append(float(value))
    return returned["score"]
