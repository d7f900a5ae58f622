"""What the built-in rewards share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import partial
from typing import Any

from strop.data.conversation import Conversation
from strop.data.templates.calls import split_reasoning
from strop.options import TrainOptions
from strop.rl.episode import Episode
from strop.rl.rewards.deadline import outcome_of

_FENCED = re.compile(
    r"^[ \t]*```[ \t]*+([^\s`]*+)[^\n`]*+\n(.*?)```[ \t\r]*$", re.DOTALL | re.MULTILINE
)


class BuiltIn(ABC):
    """Scores one episode at a time. One that can hang keeps its own time, and raises Overdue."""

    def __init__(self, options: TrainOptions) -> None:
        self.options = options

    @abstractmethod
    def __call__(self, row: Conversation, episode: Episode) -> float: ...

    def expected(self, row: Conversation) -> Any:
        """What it needs from a row. Every row is asked before training, so none fails mid-run."""
        return None

    def outcomes(self, pairs: list[tuple[Conversation, Episode]]) -> Iterable[Any]:
        return (outcome_of(partial(self, *pair)) for pair in pairs)


def last_text(episode: Episode) -> str:
    turns = [message for message in episode.messages or [] if message["role"] == "assistant"]
    return (turns[-1].get("content") or "") if turns else episode.text


def final_answer(episode: Episode) -> str:
    return split_reasoning(last_text(episode))[1].strip()


def last_block(text: str, *languages: str) -> str:
    """The last fenced block in one of the languages, or else in none, or else the whole text."""
    blocks = _FENCED.findall(text)
    named = [code for language, code in blocks if language.lower() in languages]
    return (named or [code for language, code in blocks if not language] or [text])[-1]


def setting(row: Conversation, column: str, default: Any) -> Any:
    """A row's own setting wins over the option. CSV files leave a gap as empty text."""
    cell = row.cells.get(column)
    return default if cell is None or cell == "" else cell
