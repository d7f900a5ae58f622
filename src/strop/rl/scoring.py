"""Scores a generation with all of its rewards."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, count, islice
from statistics import fmean
from types import SimpleNamespace
from typing import Any, Self

from strop.console import say
from strop.data.conversation import Conversation
from strop.data.preparation import PreparedData
from strop.errors import StropError, located
from strop.options import TrainOptions
from strop.rl.episode import Episode
from strop.rl.reward_functions import RewardFunction
from strop.rl.rewards.built_in import BuiltIn
from strop.rl.rewards.calling import Caller, Part, described
from strop.rl.rewards.deadline import Overdue
from strop.rl.rewards.event_loop import outcomes_within
from strop.rl.rewards.signatures import Pair, Signature

Judge = Callable[[list[Conversation], list[Episode]], Sequence[float | None]]
# A stray hang in each large generation is normal. These many mean that a reward is broken.
HANGING_GENERATIONS = 3  # in a row, each on half of its completions or more
HANGING_COMPLETIONS = 32  # in a row, so that a dead judge does not cost hours


@dataclass
class Scores:
    """Each list has an entry per completion, group after group."""

    by_function: dict[str, list[float | None]] = field(default_factory=dict)
    totals: list[float | None] = field(default_factory=list)  # None leaves a completion out
    extra_columns: dict[str, list[Any]] = field(default_factory=dict)
    logged: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    timed_out: set[int] = field(default_factory=set)  # places in those lists

    @staticmethod
    def joined(parts: list["Scores"]) -> "Scores":
        whole = Scores()
        columns = dict.fromkeys(name for part in parts for name in part.extra_columns)
        for part in parts:
            whole.timed_out.update(place + len(whole.totals) for place in part.timed_out)
            whole.totals += part.totals
            for name, values in part.by_function.items():
                whole.by_function.setdefault(name, []).extend(values)
            for name in columns:
                cells = part.extra_columns.get(name, [None] * len(part.totals))
                whole.extra_columns.setdefault(name, []).extend(cells)
            for name, numbers in part.logged.items():
                whole.logged[name] += numbers
        return whole

    def means(self) -> dict[str, float | None]:
        each = {f"reward/{name}": values for name, values in self.by_function.items()}
        logged = {f"logged/{name}": values for name, values in self.logged.items()}
        named: dict[str, Any] = {"reward": self.totals, **each, **logged}
        known = {name: [v for v in values if v is not None] for name, values in named.items()}
        means = {name: fmean(values) if values else None for name, values in known.items()}
        return means | {"timed_out": len(self.timed_out)}


class Scorer:
    def __init__(
        self,
        functions: dict[str, RewardFunction],
        columns: list[str],
        options: TrainOptions,
        weights: Sequence[float] = (),
    ) -> None:
        if len(weights) not in (0, len(functions)):
            raise StropError(f"There are {len(functions)} rewards, but {len(weights)} weights.")
        self.trainer_state = SimpleNamespace(global_step=0, max_steps=options.max_steps or 1)
        self._weights = dict(zip(functions, weights or [1.0] * len(functions), strict=True))
        self._callers = [
            Caller(name, f, Signature(f, columns, self.trainer_state), options.reward_timeout)
            for name, f in functions.items()
        ]
        self._judges: dict[str, Judge] = {}
        self._hanging_generations = Counter[str]()
        self._group = options.num_generations or options.stage_defaults()["num_generations"]

    def checked(self, data: PreparedData) -> Self:
        """Checks all rows for the built-in rewards, and tries each reward on one row."""
        if built_ins := [c.function for c in self._callers if isinstance(c.function, BuiltIn)]:
            for example in chain(data.train, data.validation):
                with located(example.place):
                    for built_in in built_ins:
                        built_in.expected(example.conversation)
        for example in islice(chain(data.train, data.validation), 1):
            ids = example.samples[0].token_ids[-8:].tolist()
            self.try_on(example.conversation, ids, self._group if len(data.train) else 1)
        return self

    @property
    def names(self) -> list[str]:
        return list(self._weights)

    def add(self, name: str, judge: Judge) -> None:
        """A judge is trusted: it has no trial and no deadline."""
        if name in self._weights:
            raise StropError(f"Two rewards are named {name}. Rename the function.")
        self._judges[name], self._weights[name] = judge, 1.0

    def score(self, conversations: list[Conversation], groups: list[list[Episode]]) -> Scores:
        pairs = [(row, e) for row, group in zip(conversations, groups, strict=True) for e in group]
        scores = Scores({name: [None] * len(pairs) for name in self.names})
        if not pairs:
            return scores
        numbers = count()
        places = [[next(numbers) for _ in group] for group in groups if group]
        for caller, done in self._start(pairs, places).items():
            self._collect(caller, done, pairs, scores)
        for name, judge in self._judges.items():
            values = judge([row for row, _ in pairs], [episode for _, episode in pairs])
            scores.by_function[name] = [None if v is None or math.isnan(v) else v for v in values]
        for group in places:
            scores.totals += self._totals(scores, group)
        return scores

    def try_on(self, row: Conversation, token_ids: list[int], size: int) -> None:
        """No model has been loaded, so the row's own solution stands in for the completions."""
        text = "An answer." if row.solution is None else str(row.solution)
        pairs = [(row, Episode(text, token_ids))] * size
        for caller in self._callers:
            if not isinstance(caller.function, BuiltIn):
                caller.check_parameters(pairs[0])
            [part] = caller.run(caller.first_parts([list(range(size))])[:1], pairs)
            if isinstance(part.outcome, Overdue):
                say(f"The reward {caller.name} timed out when it was tried on {row.place}.")
            else:
                caller.values(part, pairs)

    def _start(self, pairs: list[Pair], places: list[list[int]]) -> dict[Caller, Iterable[Part]]:
        """Async rewards run at once. The others run one by one, when their parts are read."""
        parts = {caller: caller.first_parts(places) for caller in self._callers}
        if together := [(c, part) for c in parts if c.is_async for part in parts[c]]:
            calls = [caller.call(part, pairs) for caller, part in together]
            outcomes = outcomes_within(together[0][0].seconds, calls)
            for (_, part), outcome in zip(together, outcomes, strict=True):
                part.outcome = outcome
        return {c: parts[c] if c.is_async else c.run(parts[c], pairs) for c in parts}

    def _collect(
        self, caller: Caller, done: Iterable[Part], pairs: list[Pair], scores: Scores
    ) -> None:
        hung, in_a_row, was_split = [], 0, False
        for part in caller.narrowed(done, pairs):
            if isinstance(part.outcome, Overdue):
                hung += part.places
                if (in_a_row := in_a_row + 1) == HANGING_COMPLETIONS:
                    raise _keeps_hanging(caller, f"{in_a_row} completions", pairs[hung[-1]])
                continue
            in_a_row = 0
            was_split |= not caller.takes_one and len(part.places) < len(pairs)
            for place, value in zip(part.places, caller.values(part, pairs), strict=True):
                scores.by_function[caller.name][place] = value
            for name, cells in part.log.columns.items():
                column = scores.extra_columns.setdefault(name, [None] * len(pairs))
                for place, cell in zip(part.places, cells, strict=False):
                    column[place] = cell
            for name, numbers in part.log.metrics.items():
                scores.logged[name] += numbers
        if was_split and not hung:
            say(f"The reward {caller.name} was run again in parts: raise reward_timeout.")
        scores.timed_out.update(hung)
        streak = self._hanging_generations[caller.name] + 1 if 2 * len(hung) >= len(pairs) else 0
        self._hanging_generations[caller.name] = streak
        if streak >= HANGING_GENERATIONS:
            raise _keeps_hanging(caller, f"half or more of {streak} generations", pairs[hung[-1]])

    def _totals(self, scores: Scores, group: list[int]) -> list[float | None]:
        """A reward that gives the whole group None does not apply to it, unless it hung."""
        terms = [
            [None if (value := values[i]) is None else self._weights[name] * value for i in group]
            for name, values in scores.by_function.items()
            if self._weights[name] and any(values[place] is not None for place in group)
        ]
        totals: list[float | None] = []
        for number, place in enumerate(group):
            known = [term for column in terms if (term := column[number]) is not None]
            complete = terms and len(known) == len(terms) and place not in scores.timed_out
            totals.append(math.fsum(known) if complete else None)
        return totals


def _keeps_hanging(caller: Caller, extent: str, last: Pair) -> StropError:
    return StropError(
        f"The reward {caller.name} keeps hanging: it timed out on {extent} in a row, last on "
        f"{described(last)}. If it is only slow, raise reward_timeout ({caller.seconds:g} s)."
    )
