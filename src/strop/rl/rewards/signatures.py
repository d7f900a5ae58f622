"""What a reward function is given, by the tool that it was written for: TRL, ms-swift or verl."""

import copy
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from strop.data.conversation import Conversation, Message
from strop.rl.episode import Episode
from strop.rl.introspection import signature_of
from strop.rl.plugins import is_for_swift
from strop.rl.rewards.built_in import last_text

Pair = tuple[Conversation, Episode]


@dataclass
class Log:
    """What one call reports besides rewards. A call that is stopped leaves nothing behind."""

    columns: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))


class Signature:
    def __init__(self, function: Callable[..., Any], columns: list[str], state: Any) -> None:
        self._function = function
        self._columns = columns  # every call gets them all, whichever rows are in its batch
        self._state = state
        self._parameters = signature_of(function).parameters
        self._is_swift = is_for_swift(function)
        self.is_verl = "solution_str" in self._parameters

    def keywords(self, pairs: list[Pair], log: Log) -> dict[str, Any]:
        return taken_by(self._function, self.offered(pairs, log))

    def offered(self, pairs: list[Pair], log: Log) -> dict[str, Any]:
        """Fresh copies, so that a function that edits its arguments changes nothing else."""
        if self.is_verl:
            return copy.deepcopy(_verl(*pairs[0]))
        lists = {name: [row.cells.get(name) for row, _ in pairs] for name in self._columns}
        lists |= _transposed([_trl(*pair) for pair in pairs])
        swift = _transposed([_swift(*pair) for pair in pairs])
        if self._is_swift:
            lists |= swift
        else:
            lists |= {k: v for k, v in swift.items() if k in self._parameters and k not in lists}
        return {name: [copy.deepcopy(v) for v in values] for name, values in lists.items()} | {
            "trainer_state": self._state,
            "log_extra": lambda column, values: log.columns[column].extend(values),
            "log_metric": lambda name, value: log.metrics[name].append(float(value)),
        }


def taken_by(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    """The keywords that it names, or all of them if it has `**kwargs`."""
    parameters = signature_of(function).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return {name: value for name, value in offered.items() if takes_all or name in parameters}


def _trl(row: Conversation, episode: Episode) -> dict[str, Any]:
    is_text = row.prompt_is_text and episode.messages is None
    return {
        "prompts": row.written_prompt,
        "solution": row.solution,
        "completions": episode.text if is_text else _turns(episode),
        "completion_ids": list(episode.token_ids),
    }


def _swift(row: Conversation, episode: Episode) -> dict[str, Any]:
    return {
        "completions": last_text(episode),
        "messages": row.prompt + _turns(episode),
        "response_token_ids": list(episode.token_ids),
        "finish_reason": episode.finish_reason,
        "is_truncated": episode.finish_reason == "length",
    }


def _verl(row: Conversation, episode: Episode) -> dict[str, Any]:
    grading = row.cells.get("reward_model")
    truth = grading.get("ground_truth") if isinstance(grading, dict) else None
    return {
        "data_source": row.cells.get("data_source"),
        "solution_str": last_text(episode),
        "ground_truth": row.solution if truth is None else truth,
        "extra_info": row.cells.get("extra_info") or {},
    }


def _turns(episode: Episode) -> list[Message]:
    if episode.messages is None:
        return [{"role": "assistant", "content": episode.text}]
    return episode.messages


def _transposed(records: list[dict[str, Any]]) -> dict[str, list[Any]]:
    return {name: [record[name] for record in records] for name in records[0]}
