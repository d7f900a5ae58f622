"""Scores a result file with metrics and rewards. What can't be scored gets no score, not 0."""

from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from itertools import batched
from typing import Any

import numpy as np

from strop.data.conversation import Conversation
from strop.errors import StropError
from strop.inference.job import check_some_row
from strop.inference.metrics import METRICS, load_metrics
from strop.inference.predictors import Answers, Classes, Predictor
from strop.inference.results import Results
from strop.inference.rows import NumberedRow, Rows
from strop.rl.episode import Episode
from strop.rl.reward_model import RewardModel
from strop.rl.rewards.built_in import BuiltIn
from strop.rl.scoring import Scorer
from strop.runs.folder import Record

CHUNK_RESPONSES = 256
TOTAL = "reward"
Grades = dict[str, np.ndarray]  # for each metric [rows, samples], with NaN where there is none


class Grader:
    """Making one finds the mistakes that would otherwise show after all rows are answered."""

    def __init__(self, predictor: Predictor, rows: Rows, reward_model: str | None = None) -> None:
        options = predictor.options
        if not isinstance(predictor, Answers | Classes):
            raise StropError(f"Metrics score texts and classes, not task_type {options.task_type}.")
        self._predictor, self._rows, self._reward_model = predictor, rows, reward_model
        self._training = options.as_training("grpo")
        rewards = [spec for spec in options.reward_funcs if spec not in METRICS]
        if options.reward_weights and rewards != options.reward_funcs:
            raise StropError("acc and rouge take no weight. Give them as metric.")
        extra = [spec for spec in options.metric if spec not in options.reward_funcs]
        functions = load_metrics(options.reward_funcs + extra, self._training)
        weights = options.reward_weights or [1.0] * len(rewards)
        total = f"total {TOTAL}" if TOTAL in functions else TOTAL
        self._total = [total] if len(rewards) + bool(reward_model) > 1 else []
        for name, function in functions.items():
            if isinstance(function, BuiltIn):
                check_some_row(rows, partial(self._expected, function))
                functions[name] = _WherePossible(function)
        first = next(filter(None, map(self._read_if_possible, rows)))
        weights = weights + [0.0] * (len(functions) - len(weights))
        columns = list(dict.fromkeys([*rows.columns, *first.cells]))
        self._scorer = Scorer(functions, columns, self._training, weights)
        self._scorer.try_on(first, [0], options.n)
        if reward_model:
            self._scorer.add("model", lambda rows, episodes: self._judge(rows, episodes))

    def grade(self, results: Results) -> Grades:
        samples = self._predictor.options.n if isinstance(self._predictor, Answers) else 1
        names = [*self._scorer.names, *self._total]
        grades = {name: np.full((len(results), samples), np.nan) for name in names}
        for chunk in batched(self._answered(results), max(CHUNK_RESPONSES // samples, 1)):
            places = [(index, sample) for index, _, group in chunk for sample in group]
            groups = [list(group.values()) for _, _, group in chunk]
            scores = self._scorer.score([row for _, row, _ in chunk], groups)
            for name in names:
                values = scores.by_function.get(name, scores.totals)
                grades[name][tuple(zip(*places, strict=True))] = np.array(values, float)
        return grades

    @cached_property
    def _judge(self) -> RewardModel:
        """It is loaded only once the model that answers has gone."""
        budget = {"micro_batch_tokens": self._training.max_step_tokens}
        return RewardModel(str(self._reward_model), self._training.model_copy(update=budget))

    def _read(self, row: NumberedRow) -> Conversation:
        read = self._predictor.read(row)
        if isinstance(self._predictor, Classes):  # as a prompt whose answer is the label
            if read.text is not None:
                read.messages = [{"role": "user", "content": read.text}]
            read.answer_start, read.prompt_is_text = len(read.messages), True
            read.solution = "chosen" if read.rejected else read.target
        return read

    def _expected(self, reward: BuiltIn, row: NumberedRow) -> Any:
        return reward.expected(self._read(row))

    def _read_if_possible(self, row: NumberedRow) -> Conversation | None:
        try:
            return self._read(row)
        except StropError:
            return None

    def _answered(self, results: Results) -> Iterator[tuple[int, Conversation, dict[int, Episode]]]:
        for index, (row, line) in enumerate(zip(self._rows, results, strict=True)):
            if "error" in line:
                continue
            read = self._read(row)
            if isinstance(self._predictor, Classes):
                group = {0: Episode(_verdict(read, line))}
            else:
                group = _episodes(line)
            if group:
                yield index, read, group


def _verdict(row: Conversation, line: Record) -> str:
    """A class, or the side of a pair that a reward model prefers."""
    if "rejected_response" in line:
        return "chosen" if line["response"] > line["rejected_response"] else "rejected"
    known = line.get("reference") in line.get("probabilities", ())
    row.solution = line["reference"] if known else None
    return str(line["response"])


def samples_of(line: Record) -> list[Record]:
    if "samples" not in line:
        return [line]
    pairs = zip(line["responses"], line["samples"], strict=True)
    return [{"response": text} | sample for text, sample in pairs]


def _episodes(line: Record) -> dict[int, Episode]:
    return {
        number: Episode(sample["response"], sample.get("token_ids", []), sample["finish_reason"])
        for number, sample in enumerate(samples_of(line))
        if "error" not in sample
    }


class _WherePossible(BuiltIn):
    """Leaves out the rows that lack what a built-in reward needs, such as an answer."""

    def __init__(self, reward: BuiltIn) -> None:
        super().__init__(reward.options)
        self._reward = reward

    def __call__(self, row: Conversation, episode: Episode) -> float:
        return self._reward(row, episode)

    def outcomes(self, pairs: list[tuple[Conversation, Episode]]) -> Iterable[Any]:
        fits = [self._fits(row) for row, _ in pairs]
        fitting = [pair for pair, is_fit in zip(pairs, fits, strict=True) if is_fit]
        outcomes = iter(self._reward.outcomes(fitting))
        return (next(outcomes) if is_fit else None for is_fit in fits)

    def _fits(self, row: Conversation) -> bool:
        try:
            self._reward.expected(row)
        except StropError:
            return False
        return True
