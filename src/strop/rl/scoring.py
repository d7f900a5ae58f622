"""Calls reward functions as TRL does, and checks what they return."""

import copy
import inspect
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from strop.data.conversation import Conversation
from strop.data.preparation import PreparedData
from strop.errors import StropError, first_line, located
from strop.options import TrainOptions
from strop.rl.accuracy import accuracy, solution_text
from strop.rl.episode import Episode
from strop.rl.reward_functions import RewardFunction


@dataclass
class Scores:
    """Each list has an entry per completion, group after group."""

    by_function: dict[str, list[float | None]] = field(default_factory=dict)
    totals: list[float | None] = field(default_factory=list)  # None leaves a completion out
    extra_columns: dict[str, list[Any]] = field(default_factory=dict)
    logged: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def means(self) -> dict[str, float | None]:
        each = {f"reward/{name}": values for name, values in self.by_function.items()}
        logged = {f"logged/{name}": values for name, values in self.logged.items()}
        named: dict[str, Any] = {"reward": self.totals, **each, **logged}
        known = {name: [v for v in values if v is not None] for name, values in named.items()}
        return {name: fmean(values) if values else None for name, values in known.items()}


class Scorer:
    def __init__(
        self,
        functions: dict[str, RewardFunction],
        data: PreparedData,
        options: TrainOptions,
        weights: Sequence[float] = (),
    ) -> None:
        self.judges: dict[str, Any] = {}
        self.functions = functions
        self.columns = data.columns  # every call gets them all, whichever rows are in its batch
        self.trainer_state = SimpleNamespace(global_step=0, max_steps=0)
        if accuracy in functions.values():  # a row without an answer should not fail mid-run
            for example in chain(data.train, data.validation):
                with located(example.place):
                    solution_text(example.conversation.solution)
        keywords = self._keywords([], [], Scores())
        for name, function in functions.items():
            try:
                inspect.signature(function).bind(**_accepted(function, keywords))
            except TypeError as error:
                offered = ", ".join(keywords)
                raise StropError(
                    f"The reward {name} can't be called: {error}. It can take: {offered}."
                ) from None

    @property
    def names(self) -> list[str]:
        return [*self.functions, *self.judges]

    def add(self, name: str, judge: Any) -> None:
        self.judges[name] = judge

    def score(self, conversations: list[Conversation], groups: list[list[Episode]]) -> Scores:
        rows = [row for row, group in zip(conversations, groups, strict=True) for _ in group]
        completions = [completion for group in groups for completion in group]
        scores = Scores()
        for name in self.functions:
            scores.by_function[name] = self._call(name, rows, completions, scores)
        for name, judge in self.judges.items():
            scores.by_function[name] = judge(rows, completions)
        for group in groups:
            span = slice(len(scores.totals), len(scores.totals) + len(group))
            scores.totals += _totals([values[span] for values in scores.by_function.values()])
        return scores

    def _call(
        self, name: str, rows: list[Conversation], completions: list[Episode], scores: Scores
    ) -> list[float | None]:
        try:
            returned = self._invoke(name, rows, completions, scores)
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            where = self._culprit(name, rows, completions, type(error))
            raise StropError(f"The reward {name} failed{where} with {cause}") from error
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(values, list | tuple) or len(values) != len(rows):
            raise StropError(
                f"The reward {name} should return a list of {len(rows)} numbers, one for each "
                f"completion, not {returned!r:.80}."
            )
        return [_number(value, name, row) for value, row in zip(values, rows, strict=True)]

    def _invoke(
        self, name: str, rows: list[Conversation], completions: list[Episode], scores: Scores
    ) -> Any:
        function = self.functions[name]
        return function(**_accepted(function, self._keywords(rows, completions, scores)))

    def _culprit(
        self, name: str, rows: list[Conversation], completions: list[Episode], kind: type
    ) -> str:
        """Names the first row that raises the same error alone."""
        for row, completion in zip(rows, completions, strict=True):
            try:
                self._invoke(name, [row], [completion], Scores())
            except Exception as error:
                if type(error) is kind:
                    return f" on {row.place} (completion {completion.text!r:.80})"
        return ""

    def _keywords(
        self, rows: list[Conversation], completions: list[Episode], scores: Scores
    ) -> dict[str, Any]:
        """Fresh copies, so that a function that edits its arguments changes nothing else."""
        prompts = [row.written_prompt for row in rows]
        columns: dict[str, list[Any]] = {
            name: [row.cells.get(name) for row in rows] for name in self.columns
        }
        columns |= {"prompts": prompts, "solution": [row.solution for row in rows]}
        return {name: [copy.deepcopy(v) for v in values] for name, values in columns.items()} | {
            "completions": [
                c.text if isinstance(prompt, str) else [{"role": "assistant", "content": c.text}]
                for prompt, c in zip(prompts, completions, strict=True)
            ],
            "completion_ids": [list(completion.token_ids) for completion in completions],
            "trainer_state": self.trainer_state,
            "log_extra": lambda column, values: scores.extra_columns.update({column: list(values)}),
            "log_metric": lambda name, value: scores.logged[name].append(float(value)),
        }


def _accepted(function: RewardFunction, keywords: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return keywords
    return {name: value for name, value in keywords.items() if name in parameters}


def _number(value: Any, name: str, row: Conversation) -> float | None:
    if value is None:
        return None
    if not hasattr(value, "__float__") or math.isinf(value):
        raise StropError(
            f"The reward {name} returned {value!r:.60} for {row.place}, not a finite number."
        )
    return None if math.isnan(value) else float(value)


def _totals(by_function: list[list[float | None]]) -> list[float | None]:
    """Sums one group's rewards. A function that gives the whole group None does not apply to it."""
    applying = [values for values in by_function if any(v is not None for v in values)]
    columns = zip(*(applying or by_function), strict=True)
    return [None if None in column else math.fsum(column) for column in columns]
